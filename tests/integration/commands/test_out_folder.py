"""`--out` replaces only what it made."""

import json

import pytest
from support.nodes import SMALL, set_flags

BRIEF = ("--nodes", 1, *set_flags(SMALL))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("lab", "metrics.jsonl"),
        ("lab", "result.json"),
        ("lab", "tensorboard/mine"),
        ("lab", "ledger.sqlite"),
        ("swarm", "result.json"),
        ("swarm", "node-1/status.json"),
        ("experiment attacks --only text --seeds 1", "attacks.csv"),
        ("experiment advantage", "advantage.png"),
    ],
)
def test_a_folder_with_the_users_own_files_is_refused_untouched(cli, tmp_path, command, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    code, _, err = cli(*command.split(), "--rounds", 0, "--out", ".")
    assert (code, len(err.splitlines()), "choose another --out" in err) == (2, 1, True)
    assert contents(tmp_path) == before


def test_the_users_manifest_is_never_rewritten(cli, tmp_path):
    cli("init", "swarm.toml", *set_flags(SMALL))
    path = tmp_path / "swarm.toml"
    path.write_text(written := f"# Mine.\n{path.read_text()}")
    assert "--out did not make" in cli("lab", *BRIEF, "--rounds", 0, "--out", ".")[2]
    for rounds in (0, 1):
        assert cli("lab", "--swarm", path, "--nodes", 1, "--rounds", rounds, "--out", ".")[0] == 0
    assert path.read_text() == written


def test_a_second_run_replaces_the_first_and_nothing_else(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for rounds in (2, 1):
        assert cli("lab", *BRIEF, "--rounds", rounds, "--out", ".")[0] == 0
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 1
    assert json.loads((tmp_path / "result.json").read_text())["rounds"] == 1
    kept = (tmp_path / "swarm.toml").read_text()
    assert "\nrounds = 1\n" in kept
    assert cli("lab", "--swarm", "swarm.toml", "--nodes", 1, "--rounds", 0, "--out", ".")[0] == 0
    assert [(tmp_path / name).read_text() for name in ("swarm.toml", "notes.txt")] == [kept, "mine"]


def test_an_experiment_runs_beside_the_users_files_and_replaces_none(cli, tmp_path):
    for name in ("rows.csv", "judge.csv"):
        (tmp_path / name).write_text("mine")
    (tmp_path / "curve.toml").write_text('kind = "advantage-curve"\nsamples = 5\n[grid]\ngrpo.group = [4]')
    assert cli("experiment", "curve.toml", "--out", ".")[0] == 0
    assert "--out did not make judge.csv" in cli("experiment", "judge", "--out", ".")[2]
    assert [(tmp_path / name).read_text() for name in ("rows.csv", "judge.csv")] == ["mine"] * 2
