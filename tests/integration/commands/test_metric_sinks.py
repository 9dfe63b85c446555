"""TensorBoard's event files, and an offline run of Weights & Biases."""

import errno
import json
import os
import shutil
import sys
import threading
from contextlib import nullcontext

import pytest
from support.homes import answer, measured, train
from support.nodes import LOOPBACK, SMALL, set_flags
from support.sinks import curves, steps, wandb_history, wandb_records

from dgrpo.node.metrics.sinks import event_files, feed
from dgrpo.node.metrics.sinks.event_files import EventFiles, open_event_files
from dgrpo.node.metrics.sinks.feed import Feed
from dgrpo.node.metrics.sinks.scalars import Scalars
from dgrpo.node.store.home import Home

SETTINGS = {"task.eval_size": 2, "grpo.lr": 1e-4}
BRIEF = ["--nodes", 1, *set_flags(SMALL | SETTINGS)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("trained"), 3, SETTINGS, evaluate_every=2)


@pytest.fixture
def home(trained, tmp_path):
    return Home(shutil.copytree(trained.folder, tmp_path / "home"))


@pytest.fixture
def wandb_offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    # Should it ever go online, nothing listens there.
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / "own" / name))
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def reward(round_number):
    return Scalars("train", round_number, {"train/reward": 0.5})


def test_a_nodes_figures_have_trls_names_and_the_round_as_their_step(trained):
    lines = list(map(json.loads, trained.metrics_file.read_text().splitlines()))
    drawn = curves(trained.tensorboard_folder / "train")
    for tag, key in {
        "reward": "reward",
        "completions/mean_length": "length",
        "grad_norm": "gradient_norm",
    }.items():
        assert drawn[f"train/{tag}"] == [(line["round"], pytest.approx(line[key])) for line in lines]
    assert drawn["train/learning_rate"] == [(at, pytest.approx(1e-4)) for at in (1, 2, 3)]
    assert curves(trained.tensorboard_folder / "eval")["eval/reward"] == [
        (at, pytest.approx(measured(trained)[at].reward)) for at in (0, 2, 3)
    ]


def test_torn_files_and_rounds_trained_again_leave_every_step_once(home):
    (events,) = (home.tensorboard_folder / "train").iterdir()
    os.truncate(events, events.stat().st_size // 2)
    shutil.rmtree(home.tensorboard_folder / "eval")
    home.checkpoint_file.unlink()
    train(home.folder, 4, SETTINGS, evaluate_every=2)
    assert steps(home.tensorboard_folder / "train", "train/reward") == [1, 2, 3, 4]
    assert steps(home.tensorboard_folder / "eval", "eval/reward") == [0, 2, 3, 4]


def test_a_file_that_is_cut_anywhere_is_made_whole(tmp_path):
    with open_event_files(tmp_path) as files:
        files.write(reward(1))
        files.write(reward(2))
    (path,) = (tmp_path / "train").iterdir()
    whole = path.read_bytes()
    for size in range(0, len(whole) + 1, 7):
        for each in path.parent.iterdir():
            each.unlink()
        # A power cut may also leave zeros in place of the end.
        path.write_bytes(whole[:size].ljust(len(whole) * (size % 2), b"\0"))
        with open_event_files(tmp_path) as files:
            for at in range(max(0, files.last_rounds["train"]) + 1, 4):
                files.write(reward(at))
        assert steps(path.parent, "train/reward") == [1, 2, 3], size


def test_the_oldest_rounds_make_room_and_the_evaluations_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(event_files, "FILE_BYTES", 500)
    monkeypatch.setattr(event_files, "MAX_BYTES", 2000)
    with open_event_files(tmp_path) as files:
        files.write(Scalars("eval", 0, {"eval/reward": 0.5}))
        for at in range(1, 101):
            files.write(reward(at))
    kept = steps(tmp_path / "train", "train/reward")
    assert kept == list(range(kept[0], 101)) and 1 < kept[0] < 90
    assert sum(path.stat().st_size for path in (tmp_path / "train").iterdir()) <= 2000
    assert EventFiles(tmp_path).last_rounds == {"train": 100, "eval": 0}


def test_a_full_disk_is_one_warning_and_what_it_held_up_is_written_later(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(feed, "RETRY_SECONDS", 0.0)
    write, failures, recovered = EventFiles.write, [3, 3, 3], threading.Event()

    def failing(self, scalars):
        if scalars.round in failures:
            failures.pop()
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, scalars)
        if scalars.round == 5:
            recovered.set()

    monkeypatch.setattr(EventFiles, "write", failing)
    fed = Feed("TensorBoard", lambda: open_event_files(tmp_path))
    for at in (1, 2, 3, 2, 4, 5):
        fed.add(reward(at))
    assert recovered.wait(60)
    fed.close()
    assert steps(tmp_path / "train", "train/reward") == [1, 2, 3, 4, 5]
    assert caplog.text.count("No space left on device); training goes on") == 1


def test_a_sink_that_hangs_holds_up_nothing(monkeypatch, caplog):
    monkeypatch.setattr(feed, "CLOSING_SECONDS", 0.01)
    released = threading.Event()
    fed = Feed("A server", lambda: nullcontext(released.wait()))
    fed.add(reward(1))
    fed.close()
    assert "A server has not taken the last figures" in caplog.text
    fed._waiting.clear()
    released.set()


def test_a_node_trains_on_where_it_cannot_write_events(home, caplog):
    shutil.rmtree(home.tensorboard_folder)
    home.tensorboard_folder.write_text("mine")
    assert 4 in measured(train(home.folder, 4, SETTINGS))
    assert "cannot write to TensorBoard" in caplog.text and home.tensorboard_folder.read_text() == "mine"


def test_lab_writes_a_run_for_each_seed_in_place_of_the_last(cli, tmp_path):
    answer(cli, "lab", *BRIEF, "--rounds", 1, "--seeds", 2, "--out", "out")
    events = tmp_path / "out" / "tensorboard"
    assert [steps(events / f"seed-{seed}" / "train", "train/reward") for seed in (0, 1)] == [[1], [1]]
    result = answer(cli, "lab", *BRIEF, "--rounds", 2, "--out", "out")
    assert sorted(path.name for path in events.iterdir()) == ["eval", "train"]
    assert curves(events / "eval")["eval/reward"] == [
        (0, result["before"]["reward"]),
        (2, result["after"]["reward"]),
    ]


def test_wandb_gets_each_round_once_in_one_run_and_nothing_private(cli, home, wandb_offline):
    flags = ["--wandb", "--no-tensorboard", "--dashboard", "off"]
    for rounds in (3, 4):
        code, _, errors = cli("start", "--rounds", rounds, *flags)
        assert (code, "warning" in errors) == (0, False), errors
    logs = sorted(home.folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    rows = [row for path in logs for row in wandb_history(path)]
    assert [row["train/global_step"] for row in rows if "train/reward" in row] == [1, 2, 3, 4]
    assert {row["eval/global_step"]: row["eval/reward"] for row in rows if "eval/reward" in row} == {
        at: each.reward for at, each in measured(home).items()
    }
    assert all(isinstance(value, int | float) for row in rows for value in row.values())
    records = [record for path in logs for record in wandb_records(path)]
    assert len(logs) == 2 and len({each.run.run_id for each in records if each.HasField("run")}) == 1
    kinds = {each.WhichOneof("record_type") for each in records}
    assert kinds <= {"header", "run", "telemetry", "metric", "history", "summary", "exit"}
    sent = "".join(map(str, records))
    assert "grpo.lr" in sent and not any(each in sent for each in (str(home.folder.parent), "--wandb"))
    assert steps(home.tensorboard_folder / "train", "train/reward") == [1, 2, 3]


@pytest.mark.parametrize("command", [("start", "--listen", LOOPBACK), ("lab", "--out", "home"), ("swarm",)])
def test_wandb_that_is_not_installed_is_named_before_anything_is_founded(cli, tmp_path, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "wandb", None)
    code, _, errors = cli(*command, "--wandb")
    assert (code, errors.count("\n"), "pip install wandb" in errors) == (2, 1, True)
    assert {path.name for path in tmp_path.glob("home/*")} <= {"lock"}


def test_wandb_without_a_login_is_named_too(cli, tmp_path, monkeypatch, wandb_offline):
    monkeypatch.delenv("WANDB_MODE")
    code, _, errors = cli("start", "--listen", LOOPBACK, "--wandb")
    assert (code, "wandb login" in errors, (tmp_path / "home" / "ledger.sqlite").exists()) == (2, True, False)
