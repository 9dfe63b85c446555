"""`export --push`, with the hub's real client and a mock of the hub on loopback."""

import json
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from support.homes import answer, train
from support.mock_hub import READER, WRITER, Repository, serving_hub
from support.nodes import run
from support.power_cuts import files_in

from dgrpo.node.store.home import Home

NAME = "ana/sums"
PUSH = ("export", "model", "--round", 1, "--push", NAME)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    rows = [f"What is {first} + 2?,{first + 2}" for first in range(101, 141)]
    (folder / "sums.csv").write_text("\n".join(["question,answer", *rows]))
    task = {"task.name": "custom", "task.data": str(folder / "sums.csv"), "task.examples": 1}
    return train(folder / "home", 1, task | {"lora.rank": 4, "task.eval_size": 2})


@pytest.fixture
def home(trained, tmp_path):
    return Home(shutil.copytree(trained.folder, tmp_path / "home"))


@pytest.fixture
def hub(monkeypatch, tmp_path, home):
    with serving_hub() as server:
        # The client read its environment when it was imported.
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", WRITER)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        yield server


def pushed(hub):
    return {name: held for name, held in hub.repositories[NAME].files.items() if name != ".gitattributes"}


def test_a_push_is_private_whole_and_without_keys_paths_or_rows(cli, hub, home, trained):
    code, out, errors = cli("export", "model", "--adapter", "--push", "sums")
    assert (code, f"Pushed to {hub.url}/{NAME}, which is private." in out) == (0, True), errors
    assert hub.repositories[NAME].private and pushed(hub) == files_in(Path("model"))
    sent = b"".join([*pushed(hub).values(), *(body for _, _, body in hub.received)])
    texts = [str(trained.folder.parent.parent), home.key().peer_id, WRITER, " + 2?"]
    assert not [each for each in (*map(str.encode, texts), home.key().seed) if each in sent]

    # A later export of the same swarm takes its place, and leaves what others have added.
    hub.repositories[NAME].files["notes.txt"] = b"mine"
    answer(cli, "export", "merged", "--round", 1, "--push", NAME)
    assert pushed(hub) == files_in(Path("merged")) | {"notes.txt": b"mine"}


def test_a_failed_push_leaves_the_folder_and_the_same_command_sends_only_its_own_files(
    cli, hub, home, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", READER)
    code, _, errors = cli(*PUSH)
    assert (code, "no permission to write there (the token is read-only)" in errors) == (2, True)
    written = files_in(Path("model"))
    assert set(written) == set(json.loads(written["dgrpo.json"])["files"])

    monkeypatch.setenv("HF_TOKEN", WRITER)
    hub.failure = lambda path: "/commit/" in path and 503
    code, _, errors = cli(*PUSH, "--public")
    assert (code, "HTTP 503" in errors, "the same command pushes it" in errors) == (1, True, True)
    assert (pushed(hub), files_in(Path("model"))) == ({}, written)

    hub.failure = lambda path: None
    assert "holds round 1 of swarm" in cli("export", "model", "--round", 0, "--push", NAME, "--public")[2]
    shutil.copy(home.key_file, "model")
    shutil.rmtree(home.folder)
    answer(cli, "export", "model", "--push", NAME, "--public")
    assert (pushed(hub), hub.repositories[NAME].private) == (written, False)

    Path("model/tokenizer.json").unlink()
    Path("model/tokenizer.json").symlink_to("identity.key")
    assert "has lost its file 'tokenizer.json'" in cli(*PUSH, "--public")[2]


def test_an_export_with_rows_or_paths_is_never_pushed(cli, hub):
    answer(cli, "export", "model", "--round", 1, "--private")
    assert "was exported with --private" in cli(*PUSH)[2]
    record = json.loads(Path("model/dgrpo.json").read_text())
    Path("model/dgrpo.json").write_text(
        json.dumps({key: record[key] for key in record.keys() - {"private", "files"}})
    )
    assert "by an earlier dgrpo" in cli(*PUSH)[2]
    assert not hub.repositories


def another_swarms_record():
    record = dict.fromkeys(["forked_from", "halted_at", "before", "held_out"])
    record |= {"swarm_id": "ab" * 32, "round": 1, "exact": True, "adapter": False, "settings": {}}
    return json.dumps(record | {"weights_digest": "", "data_digest": ""}).encode()


@pytest.mark.parametrize(
    ("token", "existing", "flags", "cause"),
    [
        ("", None, [], "needs a login to the hub: run `hf auth login`"),
        ("hf_revoked", None, [], "the hub refuses your token"),
        (WRITER, Repository(files={"model.safetensors": b""}), [], "holds another model"),
        (WRITER, Repository(files={"dgrpo.json": b"{"}), [], "holds another model"),
        (WRITER, Repository(files={"dgrpo.json": another_swarms_record()}), [], "from swarm abababab"),
        (WRITER, Repository(private=False), [], "is public; add --public"),
        (WRITER, Repository(), ["--public"], "is private"),
        (WRITER, None, ["--private"], "are never pushed"),
        (WRITER, None, ["--push", "a/b/c"], "as OWNER/NAME"),
        (WRITER, None, ["--push", ""], "as OWNER/NAME"),
    ],
)
def test_what_stands_in_the_way_is_named_before_anything_is_written(
    cli, hub, monkeypatch, token, existing, flags, cause
):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.repositories |= {NAME: existing} if existing else {}
    code, out, errors = cli(*PUSH, *flags)
    assert (code, out, cause in errors.splitlines()[-1]) == (2, "", True), errors
    assert not Path("model").exists() and {method for method, _, _ in hub.received} <= {"GET", "HEAD"}


@pytest.mark.walkthrough
def test_the_command_goes_where_hf_endpoint_says_with_the_stored_login(trained, tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "token").write_text(WRITER)
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))
    }
    with serving_hub() as hub:
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "no_proxy": "127.0.0.1"}
        done = run(
            *PUSH, "--home", trained.folder, cwd=tmp_path, env=environment | {"HF_HUB_DISABLE_XET": "1"}
        )
    assert done.returncode == 0, done.stderr
    assert pushed(hub) == files_in(tmp_path / "model")
