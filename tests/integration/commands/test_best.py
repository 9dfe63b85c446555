"""Periodic measurements, and the best weights that a node keeps."""

import signal

import pytest
from support.homes import answer, best_round, digests, measured, train

from dgrpo.node.cli.commands.status import read_status
from dgrpo.node.config.manifest_file import resolve_manifest
from dgrpo.node.daemon import evaluating
from dgrpo.node.daemon.evaluating import Evaluator, default_interval
from dgrpo.node.errors import Halt
from dgrpo.node.metrics.incremental_evaluation import IncrementalEvaluation
from dgrpo.node.store.best import kept_round
from dgrpo.node.store.checkpoint import load_checkpoint
from dgrpo.node.store.home import Home
from dgrpo.node.store.local import Retention

SETTINGS = {"lora.rank": 4, "grpo.lr": 1e-3, "task.eval_size": 4, "task.eval_samples": 1}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("undisturbed"), 8, SETTINGS, evaluate_every=2)


def test_the_best_file_holds_the_best_rounds_trainable_tensors(undisturbed):
    assert list(measured(undisturbed)) == [0, 2, 4, 6, 8]
    best = load_checkpoint(undisturbed.best_file)
    assert (best.round, best.digests[:32].hex()) == (
        best_round(undisturbed),
        digests(undisturbed)[best.round],
    )
    assert all(name.startswith("weights/") and ".lora_" in name for name in best.tensors)
    assert not undisturbed.challenger_file.exists()


def test_with_no_time_to_spare_a_measurement_takes_several_rounds_and_changes_nothing(
    undisturbed, tmp_path, monkeypatch
):
    monkeypatch.setattr(evaluating, "GRACE_FRACTION", 0.0)
    home = train(tmp_path, 8, SETTINGS, evaluate_every=2)
    # One completion after each round: round 2's fourth comes after round 5.
    assert measured(home) == {at: measured(undisturbed)[at] for at in (0, 2, 6, 8)}
    assert digests(home) == digests(undisturbed)


@pytest.fixture
def stop_in_round_3():
    """Sends this process the signal from a node's round, and then puts back the handlers."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield lambda summary: summary.round == 3 and signal.raise_signal(signal.SIGTERM)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_a_signal_ends_a_measurement_under_way_and_measures_the_last_round(
    undisturbed, tmp_path, monkeypatch, stop_in_round_3
):
    monkeypatch.setattr(evaluating, "GRACE_FRACTION", 0.0)
    home = train(tmp_path, None, SETTINGS, on_round=stop_in_round_3, evaluate_every=2)
    assert list(measured(home)) == [0, 2, 3] == list(read_status(home.folder).held_out)
    assert measured(home)[2] == measured(undisturbed)[2]


def test_a_last_measurement_that_fails_does_not_fail_a_node_that_was_asked_to_stop(
    tmp_path, monkeypatch, caplog, stop_in_round_3
):
    def fail(self, deadline):
        raise Halt("out of memory")

    def on_round(summary):
        monkeypatch.setattr(IncrementalEvaluation, "advance", fail)
        stop_in_round_3(summary)

    home = train(tmp_path, None, SETTINGS, on_round=on_round, evaluate_every=0)
    assert "round 3 is left unmeasured: out of memory" in caplog.text
    assert (list(measured(home)), read_status(home.folder).state) == ([0], "stopped")


@pytest.mark.walkthrough
@pytest.mark.parametrize("step", ["_advance", "_settle"])
def test_a_node_that_dies_around_a_measurement_loses_nothing(undisturbed, tmp_path, monkeypatch, step):
    fatal, real = best_round(undisturbed), getattr(Evaluator, step)

    def dying(self, round_number, *more):
        if kept_round(Home(tmp_path).challenger_file) == fatal:
            raise RuntimeError("dead")
        return real(self, round_number, *more)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="dead"):
        patch.setattr(Evaluator, step, dying)
        train(tmp_path, 8, SETTINGS, evaluate_every=2)
    home = train(tmp_path, 8, SETTINGS, evaluate_every=2)
    assert measured(home) == measured(undisturbed)
    assert load_checkpoint(home.best_file).digests == load_checkpoint(undisturbed.best_file).digests


@pytest.mark.walkthrough
def test_the_best_outlives_pruning_and_the_status_stays_short(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluating, "LATEST_SHOWN", 2)
    # This rate soon ruins the model.
    settings = {"grpo.lr": 0.01, "snapshot_every": 2, "sampling.max_tokens": 32}
    home = train(tmp_path / "home", 9, settings, evaluate_every=1, retention=Retention(rounds=1))
    status, best = read_status(home.folder), best_round(home)
    assert best < status.first_round - 1
    assert (list(measured(home)), set(status.held_out)) == (list(range(10)), {0, best, 8, 9})
    assert answer(cli, "eval")["reward"] == measured(home)[best].reward
    assert f"{best} (its best)" in cli("export", "model", "--round", best + 1)[2]


@pytest.mark.walkthrough
def test_0_measures_only_the_ends_and_a_lone_round_0_is_not_the_best(cli, tmp_path):
    home = train(tmp_path / "home", 0, SETTINGS)
    train(home.folder, 2, SETTINGS, evaluate=False)
    assert answer(cli, "export", "model")["round"] == 2
    assert list(measured(train(home.folder, 11, SETTINGS, evaluate_every=0))) == [0, 11]


@pytest.mark.parametrize(("preset", "rounds"), [("tiny", 60), ("smol", 20), ("home", 40), ("paper-math", 10)])
def test_the_default_interval(preset, rounds):
    manifest = resolve_manifest(None, preset, {})
    assert default_interval(manifest, manifest.task.eval_size) == rounds
