"""Uploads an export to a model repository on the Hugging Face hub, with the login of the hub's own client."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from dgrpo.node.data.hub_requests import http_status, outage_of
from dgrpo.node.errors import Halt, InputError, first_line
from dgrpo.node.history.model_card import RECORD_FILE, Record
from dgrpo.node.store.home import read_stored

log = logging.getLogger(__name__)

LOG_IN = "run `hf auth login`, or set HF_TOKEN, with a token that may write"
# What the hub's page puts in a new repository.
_BLANK = {".gitattributes", "README.md", "LICENSE"}


class _Existing(NamedTuple):
    commit: str | None
    files: frozenset[str]
    # Of the export that it holds, if any.
    record: Record | None


class Repository:
    """A repository to push to. It need not exist, and is then made private unless `public` is set."""

    def __init__(self, name: str, *, public: bool) -> None:
        """Raises unless the name is well formed and the hub takes the user's token."""
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise InputError(f"--push takes a repository as OWNER/NAME or NAME, not {name!r:.100}") from None
        if not get_token():
            raise InputError(f"--push needs a login to the hub: {LOG_IN}")
        self.name, self._public, self._api = name, public, HfApi()
        with self._explaining():
            user = self._api.whoami()["name"]
        self.name = name if "/" in name else f"{user}/{name}"

    def require_room_for(self, swarm_id: str) -> None:
        """Raises if the repository holds another model, or would show this one to more people than asked."""
        with self._explaining():
            self._existing(swarm_id)

    def push(self, folder: Path, record: Record) -> str:
        """Uploads only the files that `export` wrote, in one commit. Returns the repository's URL."""
        added = [CommitOperationAdd(name, path) for name, path in _own_files(folder, record).items()]
        with self._explaining(f"; {folder} is whole, and the same command pushes it"):
            if (existing := self._existing(record.swarm_id)) is None:
                self._api.create_repo(self.name, private=not self._public)
            stale = _replaced_files(existing, record, self.name) if existing else []
            log.info("pushing %d files to %s", len(added), self.name)
            self._api.create_commit(
                self.name,
                [*added, *map(CommitOperationDelete, stale)],
                commit_message=f"Round {record.round} of dgrpo swarm {record.swarm_id:.8}",
                parent_commit=existing.commit if existing else None,
            )
        return f"{self._api.endpoint}/{self.name}"

    def _existing(self, swarm_id: str) -> _Existing | None:
        """Returns what the repository holds, or None if there is none. Raises if it is not for this swarm."""
        try:
            info = self._api.model_info(self.name)
        except RepositoryNotFoundError:
            return None
        files = frozenset(each.rfilename for each in info.siblings or [])
        record = self._record_at(info.sha) if RECORD_FILE in files else None
        if record and record.swarm_id != swarm_id:
            raise InputError(
                f"{self.name} holds another model, from swarm {record.swarm_id:.8}; name another repository"
            )
        if not record and (others := sorted(files - _BLANK)):
            raise InputError(
                f"{self.name} holds another model or other files ({others[0]!r:.80}); name another repository"
            )
        if not (info.private or self._public):
            raise InputError(f"{self.name} is public; add --public to publish the model, or name another")
        if info.private and self._public:
            raise InputError(
                f"{self.name} is private, and its earlier commits would become public too; "
                "make it public in its settings on the hub, or leave out --public"
            )
        return _Existing(info.sha, files, record)

    def _record_at(self, commit: str | None) -> Record | None:
        with TemporaryDirectory() as scratch:
            path = self._api.hf_hub_download(self.name, RECORD_FILE, revision=commit, cache_dir=scratch)
            try:
                return read_stored(Path(path), Record)
            except InputError:
                return None

    @contextmanager
    def _explaining(self, ending: str = "") -> Iterator[None]:
        """Turns the client's errors, and those of the libraries under it, into one line."""
        failed = f"cannot push to {self.name}"
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            if outage := outage_of(error):
                raise Halt(f"{failed}: the hub does not answer ({outage}); try again later{ending}") from None
            causes: dict[int | None, str] = {
                HTTPStatus.UNAUTHORIZED: f"the hub refuses your token; {LOG_IN}",
                HTTPStatus.FORBIDDEN: f"you have no permission to write there{_said(error)}; {LOG_IN} there",
                HTTPStatus.CONFLICT: f"it exists, and you have no permission to read it; {LOG_IN} there",
                HTTPStatus.PRECONDITION_FAILED: "someone has changed it meanwhile",
            }
            cause = causes.get(http_status(error), first_line(error) + _said(error))
            raise InputError(f"{failed}: {cause}{ending}") from None


def _said(error: Exception) -> str:
    """Returns the hub's own reason, such as a full quota, in brackets."""
    reason = getattr(error, "server_message", None)
    return f" ({reason:.200})" if reason else ""


def _own_files(folder: Path, record: Record) -> dict[str, Path]:
    """Returns the export's files by name. Its folder may have gained others since."""
    if record.private or not record.files:
        made = "with --private" if record.private else "by an earlier dgrpo"
        raise InputError(
            f"{folder} was exported {made}, so it may hold rows of the data or paths; export to a new folder"
        )
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if not path.is_symlink()}
    if lost := [name for name in record.files if not (name in found and found[name].is_file())]:
        raise InputError(f"{folder} has lost its file {lost[0]!r:.80}; export to a new folder")
    return {name: found[name] for name in record.files}


def _replaced_files(existing: _Existing, record: Record, name: str) -> list[str]:
    """Returns the earlier export's files that this one lacks, which might be loaded in place of its own."""
    if not (earlier := existing.record):
        return []
    if (
        record.settings["heterogeneous"]
        and earlier.settings.get("model.name") != record.settings["model.name"]
    ):
        raise InputError(f"{name} holds another member's model; name another repository")
    # An earlier dgrpo listed no files.
    own = earlier.files or [each for each in existing.files if _is_of_weights(each)]
    return sorted(existing.files.intersection(own).difference(record.files))


def _is_of_weights(name: str) -> bool:
    return "/" not in name and (".safetensors" in name or name.endswith("config.json"))
