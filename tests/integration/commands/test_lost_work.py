"""Power cuts, full disks, and files that are lost or damaged: no weights are destroyed or locked in."""

import errno
import fcntl
import json
import os
import resource
import sqlite3
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from support.homes import answer, digests, train
from support.nodes import LOOPBACK, SMALL, set_flags
from support.power_cuts import Disk, files_in, rebuild
from support.sweeps import sweep
from support.trainers import small_trainer

from dgrpo.node.errors import Halt
from dgrpo.node.round import resuming
from dgrpo.node.store.checkpoint import load_checkpoint, save_checkpoint
from dgrpo.node.store.files import replacing
from dgrpo.node.store.home import Home
from dgrpo.node.store.ledger import open_ledger
from dgrpo.node.store.local import Retention
from dgrpo.node.store.metrics_file import append_metrics
from dgrpo.node.store.read_only_ledger import read_only_ledger
from dgrpo.node.store.recovery import checkpoint_headers, resumable_genesis

# Three snapshots, of which one is pruned with the ledger's first rounds, and then a checkpoint.
ROUNDS = 7
STORED_ROUNDS = {0, 2, 4, 6, 7}
SETTINGS = SMALL | {
    "lora.rank": 1,
    "grpo.lr": 1e-3,
    "grpo.prompts": 2,
    "task.eval_size": 2,
    "snapshot_every": 2,
}
PLAN = {"retention": Retention(rounds=1), "evaluate_every": 3}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A short run: each state in which a crash could leave it, and the digest after each round."""
    root, untrained = tmp_path_factory.mktemp("run"), small_trainer(SETTINGS).learner.weights_digest().hex()
    with Disk(root).recording() as disk:
        home = train(root / "home", ROUNDS, SETTINGS, **PLAN)
    by_round = {0: untrained}
    for image in disk.images:
        for line in image.get("home/metrics.jsonl", b"").split(b"\n")[:-1]:
            by_round[json.loads(line)["round"]] = json.loads(line)["weights_digest"]
    assert len({by_round[at] for at in STORED_ROUNDS}) == len(STORED_ROUNDS)
    assert min(digests(home)) > 1 and not (home.weights_folder / "snapshot-2.safetensors").exists()
    stopped = files_in(root)
    # As after kill -9, when the last commits are only in SQLite's log.
    has_log = [each for each in disk.images if each.keys() == stopped.keys() | {"home/ledger.sqlite-wal"}]
    killed = dict(stopped)
    killed["home/ledger.sqlite"] = min((each["home/ledger.sqlite"] for each in has_log), key=len)
    killed["home/ledger.sqlite-wal"] = max((each["home/ledger.sqlite-wal"] for each in has_log), key=len)
    return SimpleNamespace(images=disk.images, digests=by_round, stopped=stopped, killed=killed)


@pytest.fixture
def home(run, tmp_path):
    """The stopped home, where the `cli` fixture looks by default."""
    return Home(rebuild(run.stopped, tmp_path) / "home")


def test_after_a_power_cut_at_any_write_the_ledger_leads_on_from_stored_weights(run, tmp_path):
    trainer, reached = small_trainer(SETTINGS), set()
    untrained = {name: each.clone() for name, each in trainer.learner.weights().items()}
    for number, image in enumerate(run.images):
        home = Home(rebuild(image, tmp_path / str(number)) / "home")
        if genesis := resumable_genesis(home):
            assert home.key().peer_id == genesis.founder and home.remembered().digests == genesis.digests
            trainer.learner.reset_to(untrained)
            with read_only_ledger(home) as ledger:
                rounds = range(max(0, ledger.first_round() - 1), ledger.chain(genesis).height.round)
                reached.add(at := resuming.resume(trainer, home, genesis, rounds, ledger.sync_points()))
            assert trainer.learner.weights_digest().hex() == run.digests[at]
            # No file of weights has its name before it is whole.
            assert set(home.folder.glob("*.safetensors")) <= checkpoint_headers(home).keys()
    assert reached == STORED_ROUNDS


@pytest.mark.parametrize("chosen", ["two", pytest.param("all", marks=pytest.mark.long)])
def test_a_node_resumes_from_a_power_cut_to_the_undisturbed_weights(run, tmp_path, chosen):
    saving = [each for each in run.images if any(".saving/snapshot-6" in name for name in each)]
    for number, image in enumerate(run.images if chosen == "all" else saving[:: len(saving) - 1]):
        home = train(rebuild(image, tmp_path / str(number)) / "home", ROUNDS, SETTINGS, **PLAN)
        assert load_checkpoint(home.checkpoint_file).digests.hex().startswith(run.digests[ROUNDS]), number
        assert not [*home.folder.rglob("*.part"), *home.weights_folder.glob(".saving")], number


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
}
FILES = [
    *("ledger.sqlite", "genesis.bin", "identity.key", "local.json", "status.json", "metrics.jsonl"),
    *("checkpoint.safetensors", "best.safetensors", "weights/snapshot-4.safetensors"),
    "weights/snapshot-6.safetensors",
    *("tensorboard/train/events.out.tfevents.0000000001", "tensorboard/eval/events.out.tfevents.0000000000"),
]
CASES = [f"stopped {name} {how}" for name in FILES for how in DAMAGE]
CASES += [f"killed {name} {how}" for name in ("ledger.sqlite", "ledger.sqlite-wal") for how in DAMAGE]


def test_the_sweep_has_every_file_of_a_home(home):
    assert files_in(home.folder).keys() == set(FILES)


@pytest.mark.parametrize(
    "case", sweep(CASES, ["stopped ledger.sqlite deleted", "killed ledger.sqlite-wal truncated"])
)
def test_one_lost_file_costs_no_other_and_the_remaining_weights_export(cli, run, tmp_path, case):
    state, name, how = case.split()
    home = Home(rebuild(getattr(run, state), tmp_path) / "home")
    stored = {each.round for path, each in checkpoint_headers(home).items() if path != home.folder / name}
    DAMAGE[how](home.folder / name)
    before = files_in(home.folder)
    for at in stored:
        assert answer(cli, "export", f"round-{at}", "--round", at)["weights_digest"] == run.digests[at]
    assert cli("fork")[0] == 0
    assert answer(cli, "export", "forked", "--home", "home-fork")["weights_digest"] == run.digests[ROUNDS]
    assert files_in(home.folder) == before

    code, _, errors = cli("start", "--listen", LOOPBACK, "--rounds", ROUNDS, "--evaluate-every", 3)
    after = files_in(home.folder)
    changed = {each for each in before if each != name and after.get(each) != before[each]}
    if code:
        assert (code, after) == (2, before)
        assert name.removesuffix(".sqlite-wal").removesuffix(".sqlite") in errors.splitlines()[-1]
        assert ("delete it" if name == "local.json" else "from a backup") in errors.splitlines()[-1]
    else:
        assert changed <= {"status.json", "local.json", "ledger.sqlite", "ledger.sqlite-wal"}
        assert digests(home).items() >= {at: run.digests[at] for at in (5, 6, 7)}.items()
        assert answer(cli, "status")["weights_digest"] == run.digests[ROUNDS]
        assert after["genesis.bin"] == run.stopped["home/genesis.bin"]
    is_needed = name.startswith(("ledger", "identity")) or (name == "local.json" and how != "deleted")
    # A log that has all the pages makes up for the end of the file.
    assert bool(code) == is_needed or case == "killed ledger.sqlite truncated"


def test_a_home_from_before_the_records_copy_exports_from_what_is_left(cli, run, home):
    home.genesis_file.unlink()
    DAMAGE["truncated"](home.ledger_file)
    swarm = load_checkpoint(home.checkpoint_file).swarm.hex()
    record = answer(cli, "export", "salvaged", "--round", "last")
    assert (record["swarm_id"], record["weights_digest"]) == (swarm, run.digests[ROUNDS])

    DAMAGE["emptied"](home.ledger_file)
    assert "cannot resume it" in cli("start", "--listen", LOOPBACK, "--rounds", 0)[2]
    assert "--swarm FILE" in cli("export", "unknown")[2]
    assert cli("init", "swarm.toml", *set_flags(SETTINGS))[0] == 0
    record = answer(cli, "export", "stated", "--round", "last", "--swarm", "swarm.toml")
    assert (record["swarm_id"], record["weights_digest"]) == (swarm, run.digests[ROUNDS])
    assert f"on round {ROUNDS} of {swarm:.8}" in cli("fork", "--swarm", "swarm.toml")[1]


def test_no_other_command_takes_a_home_without_its_ledger_for_a_fresh_one(cli, run, home, tmp_path):
    rebuild(run.stopped, tmp_path / "other")
    home.ledger_file.unlink()
    before = files_in(home.folder)
    for arguments, cause in {
        "fork --home other/home --into home": "has a swarm already",
        "relay --home home --listen /ip4/127.0.0.1/tcp/0": "is a node's home",
        "lab --rounds 0 --out home": "is a node's home",
    }.items():
        assert cause in cli(*arguments.split())[2]
    assert files_in(home.folder) == before


def test_a_fork_keeps_to_the_old_nodes_addresses_and_names_a_lost_origin(cli, home, tmp_path):
    assert cli("fork")[0] == 0
    forked = Home(tmp_path / "home-fork")
    assert forked.remembered().listen == [LOOPBACK] != home.remembered().listen
    DAMAGE["truncated"](forked.weights_folder / "origin")
    code, _, errors = cli("start", "--home", forked.folder, "--rounds", 0)
    assert (code, "origin is missing or damaged" in errors) == (2, True)


def test_export_needs_no_data_and_a_fork_takes_new_rows(cli, tmp_path):
    rows = [json.dumps(row.columns) + "\n" for row in small_trainer().dataset.training[:21]]
    (data := tmp_path / "rows.jsonl").write_text("".join(rows[:20]))
    home = train(tmp_path / "home", 3, SETTINGS | {"task.data": str(data)}, evaluate=False)
    (tmp_path / "old.jsonl").write_text(data.read_text())
    data.write_text("".join(rows))
    assert answer(cli, "export", "last")["weights_digest"] == digests(home)[3]

    assert "on round 3 of" in cli("fork", "--data", "rows.jsonl")[1]
    forked = Home(tmp_path / "home-fork")
    assert forked.remembered().data == data
    assert resumable_genesis(forked).digests["data set"] != resumable_genesis(home).digests["data set"]

    # As after a kill: the last round would have to be trained again, on the old rows.
    home.checkpoint_file.unlink()
    data.unlink()
    assert answer(cli, "export", "stored")["weights_digest"] == digests(home)[2]
    assert "--round 2 needs no training" in cli("export", "named", "--round", 3)[2]
    assert "on round 3 of" in cli("fork", "--data", "old.jsonl", "--into", "same")[1]


@contextmanager
def files_limited_to(size):
    """Make the system refuse writes as a full disk does, with an error that has no file name."""
    old = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old)


def test_a_full_disk_names_the_file_and_the_remedy_and_loses_nothing(home):
    checkpoint, before = load_checkpoint(home.checkpoint_file), files_in(home.folder)

    def record():
        with open_ledger(home.ledger_file) as ledger:
            ledger.record_summary(99, "{}")

    for path, write in {
        home.local_file: lambda: home.remember(threads=2),
        home.metrics_file: lambda: append_metrics(home.metrics_file, {"round": 99}),
        home.checkpoint_file: lambda: save_checkpoint(home.checkpoint_file, checkpoint),
        home.ledger_file: record,
    }.items():
        with pytest.raises((OSError, Halt)) as raised, files_limited_to(100):
            write()
        assert str(path) in str(raised.value) and "free some space" in str(raised.value)
    assert {name: each for name, each in files_in(home.folder).items() if each} == before


def test_macos_flushes_the_drive_and_only_an_unsupported_sync_is_passed_over(home, monkeypatch):
    calls, failure = [], None

    def control(descriptor, command):
        if failure:
            raise OSError(failure, os.strerror(failure))
        calls.append((command, os.fstat(descriptor).st_ino, home.leave_file.exists()))

    def write():
        with replacing(home.leave_file) as draft:
            draft.write_text("new")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    write()
    assert calls == [(51, home.leave_file.stat().st_ino, False), (51, home.folder.stat().st_ino, True)]
    failure = errno.ENOTSUP
    write()
    assert calls[2:] == ["fsync", "fsync"]
    failure = errno.EIO
    with pytest.raises(OSError, match="leave"):
        write()

    with closing(sqlite3.connect(home.ledger_file)) as database:
        monkeypatch.setattr(sqlite3, "connect", lambda *_, **__: database)
        with open_ledger(home.ledger_file):
            assert database.execute("PRAGMA fullfsync").fetchone() == (1,)
