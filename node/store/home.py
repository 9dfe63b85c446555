"""A node's folder: its key, ledger, checkpoint and status, and the lock that keeps a second node out."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from dgrpo.node.errors import InputError
from dgrpo.node.policy.model.settings import Engine, Memory
from dgrpo.node.protocol.membership.genesis import HUB_COMMIT, Genesis
from dgrpo.node.store.files import make_folder, replacing
from dgrpo.node.store.local import LocalJudge, Precision, Reach, Retention
from dgrpo.node.swarm.identity import KEY_BYTES, Key, PeerId

# libp2p's protobuf for an Ed25519 private key: this, the seed, then the public key.
_KEY_PREFIX = bytes.fromhex("08011240")
_WITHOUT_KEY = "restore it from a backup, or use a new --home; `export` and `fork` need no key"
_WITHOUT_SETTINGS = "delete it, and start once with the flags that it remembered, such as --listen and --data"

Stored = TypeVar("Stored", bound=BaseModel)


class Remembered(BaseModel):
    """The contents of `local.json`: what a resumed node would otherwise need to be told again."""

    version: Literal[1] = 1
    data: Path | None = None
    eval_data: Path | None = None
    # As `--reward` takes them.
    rewards: list[str] = []
    model: str | None = None
    threads: PositiveInt | None = None
    defenses: tuple[str, ...] | None = None
    # The digests of the model that this node began with, which in a heterogeneous swarm nothing else records.
    digests: dict[str, str] = {}
    # The hub's commits that this node began with, by name. The founding record may lack them.
    revisions: dict[str, Annotated[str, Field(pattern=f"^{HUB_COMMIT.pattern}$")]] = {}
    judge: LocalJudge = LocalJudge()
    # These have the port that the system chose, so that peers and old invites still find the node.
    listen: list[str] = []
    addresses: dict[PeerId, list[str]] = {}
    precision: Precision | None = None
    engine: Engine | None = None
    memory: Memory = Memory()
    reach: Reach = Reach()
    retention: Retention = Retention()
    # In hex. It proves that this key holds an invite, and admits no other key.
    credential: str = ""


@dataclass(frozen=True)
class Home:
    """The paths in a node's folder, and access to its key, lock and remembered settings."""

    folder: Path

    @property
    def key_file(self) -> Path:
        return self.folder / "identity.key"

    @property
    def ledger_file(self) -> Path:
        return self.folder / "ledger.sqlite"

    @property
    def genesis_file(self) -> Path:
        """A copy of the founding record, which says what the weights are if the ledger is lost."""
        return self.folder / "genesis.bin"

    @property
    def local_file(self) -> Path:
        return self.folder / "local.json"

    @property
    def checkpoint_file(self) -> Path:
        return self.folder / "checkpoint.safetensors"

    @property
    def weights_folder(self) -> Path:
        return self.folder / "weights"

    @property
    def leave_file(self) -> Path:
        """The file that asks the running node to leave. It holds the body of the leave message."""
        return self.folder / "leave"

    @property
    def amendment_file(self) -> Path:
        """The file that asks the founder's running node for an amendment, whose body it holds."""
        return self.folder / "amendment.json"

    @property
    def refusal_file(self) -> Path:
        """The file in which the node says why it will not ask for that amendment."""
        return self.folder / "amendment-refused.txt"

    @property
    def invited_file(self) -> Path:
        """Holds the round of the sync point that the latest invite names, which the node then keeps."""
        return self.folder / "invited"

    def invited_round(self) -> int | None:
        try:
            return int(self.invited_file.read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    @property
    def false_sum_file(self) -> Path:
        """Says which agreed result the node has found false, and keeps it from going on with that."""
        return self.folder / "failed-spot-check.txt"

    @property
    def status_file(self) -> Path:
        return self.folder / "status.json"

    @property
    def metrics_file(self) -> Path:
        return self.folder / "metrics.jsonl"

    @property
    def tensorboard_folder(self) -> Path:
        return self.folder / "tensorboard"

    @property
    def dashboard_file(self) -> Path:
        """The file that holds the dashboard's URL while it is served."""
        return self.folder / "dashboard.url"

    @property
    def token_file(self) -> Path:
        """The file that holds the token which the dashboard needs when it is not on loopback."""
        return self.folder / "dashboard.token"

    @property
    def best_file(self) -> Path:
        """The file of the weights with the best held-out reward so far."""
        return self.folder / "best.safetensors"

    @property
    def challenger_file(self) -> Path:
        """The file of the weights that are still being measured."""
        return self.folder / "challenger.safetensors"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and hold its lock, or raise InputError if another node holds it."""
        make_folder(self.folder)
        try:
            # `is_running` holds the lock for an instant.
            held = FileLock(self._lock_file).acquire(timeout=1)
        except Timeout:
            raise InputError(
                f"another node is running in {self.folder}; give this one its own --home"
            ) from None
        with held:
            self._lock_file.touch()
            yield

    def locked_at(self) -> float:
        """Return when the lock was last taken, by the clock that dates the home's other files."""
        return self._lock_file.stat().st_mtime

    def is_running(self) -> bool:
        """Return whether a node holds the lock. It writes nothing, and two callers do not see each other."""
        try:
            with self._lock_file.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except BlockingIOError:
            return True
        return False

    def key(self) -> Key:
        if not self.key_file.exists():
            raise InputError(f"{self.key_file} is missing; {_WITHOUT_KEY}")
        stored = self.key_file.read_bytes()
        seed = stored.removeprefix(_KEY_PREFIX)[:KEY_BYTES]
        if len(seed) != KEY_BYTES or stored != _encoded(Key(seed)):
            raise InputError(f"{self.key_file} is not an Ed25519 key in libp2p's format; {_WITHOUT_KEY}")
        return Key(seed)

    def ensure_key(self, fresh: Key) -> Key:
        """Return the home's key, after storing `fresh` if it has none yet."""
        if not self.key_file.exists():
            with replacing(self.key_file) as draft:
                draft.write_bytes(_encoded(fresh))
        return self.key()

    def remembered(self) -> Remembered:
        """Return the stored local settings, or the defaults if there are none."""
        return read_stored(self.local_file, Remembered, _WITHOUT_SETTINGS) or Remembered()

    def remember(self, **changes: object) -> None:
        """Change these fields of the stored local settings."""
        with replacing(self.local_file) as draft:
            draft.write_text(self.remembered().model_copy(update=changes).model_dump_json(indent=1), "utf-8")

    def keep_genesis(self, genesis: Genesis) -> None:
        """Store the copy of the founding record, unless it is here. The ledger has to have it first."""
        if not (self.genesis_file.exists() and self.genesis_file.read_bytes() == genesis.encoded):
            with replacing(self.genesis_file) as draft:
                draft.write_bytes(genesis.encoded)

    @property
    def _lock_file(self) -> Path:
        return self.folder / "lock"


def read_stored(path: Path, kind: type[Stored], remedy: str = "") -> Stored | None:
    """Return a JSON file as this model, or None if it is missing. Raises InputError if it does not fit."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise InputError(
            f"{path} is damaged, or from a newer dgrpo ({cause}){remedy and '; '}{remedy}"
        ) from None


def _encoded(key: Key) -> bytes:
    return _KEY_PREFIX + key.seed + key.public
