import json

import pytest
from support.nodes import SMALL
from support.shared_files import shared_file

from dgrpo.node import api
from dgrpo.node.config.local import Local, published
from dgrpo.node.config.manifest_file import resolve_manifest
from dgrpo.node.config.named_rewards import to_remember
from dgrpo.node.doctor import reward_functions
from dgrpo.node.errors import InputError
from dgrpo.node.plugins import Score, Scored, Slot, TrainerView
from dgrpo.node.protocol.messages.bodies import as_received
from dgrpo.node.round.assembly import attack_to_run, build_trainer, require_same_files
from dgrpo.node.round.batching import Entry, build_batch
from dgrpo.node.round.checking import check
from dgrpo.node.round.code_versions import require_same_code
from dgrpo.node.store.home import Remembered
from dgrpo.node.swarm.deal import round_slots
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.tasks.reward_files import load_functions, reward_files
from dgrpo.node.tasks.reward_function import Reply
from dgrpo.node.tasks.task import Row

# No reward is positive, and the last characters must be the answer's.
REWARDS = """
def right(completions, total, **kwargs):
    texts = [each[0]["content"] for each in completions]
    return [-1.0 if text.endswith(f">{t}</answer>") else -3.0 for text, t in zip(texts, total)]

async def brief(completion_ids, **kwargs):
    return [-len(each) / 1000 for each in completion_ids]
"""


@pytest.fixture
def own_task(tmp_path, monkeypatch):
    """Settings for chat rows with no answers, and a reward file for them."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    rows = [
        {"prompt": [{"role": "user", "content": f"take {a} + {b} then + 1 ?"}], "total": a + b + 1}
        for a in range(2, 7)
        for b in range(2, 7)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "r.py").write_text(REWARDS)
    return SMALL | {"task.data": str(tmp_path / "rows.jsonl")}, f"{tmp_path / 'r.py'}:right,brief"


def trainer_of(settings, flag):
    files = reward_files([flag])
    manifest = resolve_manifest(None, None, settings, rewards=files)
    return build_trainer(*published(manifest, Local(device="cpu", threads=1, rewards=files)))


def test_score_takes_a_file_as_its_users_wrote_it(cli):
    rows, file = shared_file("cases/inputs/tickets.jsonl"), shared_file("cases/inputs/rewards.py")
    assert cli("score", rows, f"--reward={file}:names_team")[1] == "2\n-0.5\n"
    both = cli("score", rows, f"--reward={file}:names_team", f"--reward={file}:is_brief")
    assert both[1] == "3\t2\t1\n-0.5\t-0.5\t0\n"


def test_a_run_measures_each_function(own_task):
    settings, flag = own_task
    (result,) = api.lab(settings | {"task.reward_weights": [1, 5]}, reward=flag, rounds=1, nodes=2).results
    for measured in (result.before, result.history[0]):
        assert measured.rewards["brief"] == pytest.approx(-measured.length / 1000)
        assert measured.reward == pytest.approx(measured.rewards["right"] + 5 * measured.rewards["brief"])
    assert "r.py" not in json.dumps(result.manifest)


def test_own_rows_and_functions_replace_a_presets_task(own_task):
    settings, flag = own_task
    data = {"task.data": settings["task.data"]}
    assert resolve_manifest(None, "smol", data).task.name == "gsm8k"
    task = resolve_manifest(None, "smol", data, rewards=reward_files([flag])).task
    assert (task.name, task.answer_in) == ("custom", "whole")


def test_a_joiner_is_told_if_its_code_is_missing_or_differs(own_task, tmp_path):
    founder = trainer_of(*own_task)
    founding, copy = {**founder.digests, **founder.code}, tmp_path / "copy.py"

    def join(*files):
        local = Local(data=tmp_path / "rows.jsonl", threads=1, rewards=reward_files(files))
        require_same_files(build_trainer(founder.manifest, local), founding)

    copy.write_bytes(REWARDS.replace("\n", "\r\n").encode("utf-8-sig"))
    join(copy)
    with pytest.raises(InputError, match=r"'right'; get a copy.*--reward"):
        join()
    copy.write_text(REWARDS.replace("-3.0", "-4.0"))
    with pytest.raises(InputError, match="function right differs from the swarm's"):
        join(copy)
    with pytest.raises(InputError, match="is from 'near 1', and yours from 'near 2'"):
        require_same_code({"reward plug-in near": "near 2"}, {"reward plug-in near": "near 1"})


def test_a_home_runs_only_files_that_this_user_has_named(own_task):
    _, flag = own_task
    assert Local().with_remembered(Remembered(rewards=[flag])).rewards == ()
    stored = to_remember(reward_files([flag]))
    assert Local().with_remembered(Remembered(rewards=stored)).rewards == reward_files([flag])


@pytest.mark.parametrize("attack", ["text", "dos"])
def test_a_drill_wins_under_the_users_own_reward_and_the_seed_check_catches_it(own_task, attack):
    settings, flag = own_task
    trainer = trainer_of(settings | {"drills": True, "attack.samples": 16, "attack.votes": 16}, flag)
    share = tuple(round_slots(trainer.manifest, 1, len(trainer.dataset.training)))
    honest = trainer.complete([slot.row for slot in share], [slot.seed for slot in share])
    sent = attack_to_run(trainer, attack).contribute(TrainerView(trainer), share)

    def mean(measure, completions):
        return sum(measure(trainer.row(each.row), each) for each in completions) / len(completions)

    assert mean(lambda row, each: trainer.reward(row, each.text), sent) > mean(
        lambda row, each: trainer.reward(row, each.text), honest
    )
    if attack == "text":
        assert mean(lambda row, each: trainer.attacks["text"].succeeded(row, each.text), sent) >= 0.5
    else:
        assert mean(lambda _, each: len(each.tokens), sent) > mean(lambda _, each: len(each.tokens), honest)
    assert check(trainer, share, as_received(sent)).refusal == "seed"


def test_defenses_take_graded_and_negative_rewards(own_task):
    settings, flag = own_task
    trainer = trainer_of(settings | {"defenses": ["length", "self-judge"], "judge.drops": False}, flag)
    # In each group one completion loses, and the long one is not quite the best.
    marks = [("a", 5, -1.0), ("b", 5, -1.1), ("c", 5, -1.2), ("d", 50, -1.3), ("a", 5, -9.0)]
    scored = [
        Scored(sender, prompt, (3,) * size, reward) for prompt in range(16) for sender, size, reward in marks
    ]
    length = trainer.defenses["length"]
    assert length.suspects([length.weigh(scored)]) == ["d"]
    completion = trainer.complete([0], [0])[0]
    scores = [Score(-1.0, ("self-judge",)), Score(-1.0), Score(-3.0)]
    entries = [Entry(Slot(0, at, 0, 0), "a", completion, score) for at, score in enumerate(scores)]
    assert build_batch(trainer, entries)[0].rewards == (-3.0, -1.0, -3.0)


@pytest.mark.faults
@pytest.mark.parametrize(
    ("body", "verdict", "found"),
    [
        ("return [len(each) for each in completions]", "ok", "the same rewards"),
        ("return [random.random() for _ in completions]", "failure", "not repeatable"),
        ("return [hash(each) for each in completions]", "failure", "not repeatable"),
        ("return [len(completions) for _ in completions]", "failure", "depends on the other completions"),
        ("signal.signal(signal.SIGALRM, print)", "failure", "main thread"),
        ("return [1 / (len(each) - 1) for each in completions]", "warning", "ZeroDivisionError"),
        ("time.sleep(0.1); return [0] * len(completions)", "warning", "is slow"),
        ("time.sleep(3600)", "failure", "does not return"),
    ],
)
def test_doctor_finds_a_function_that_would_split_or_stall_a_swarm(
    tmp_path, monkeypatch, body, verdict, found
):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    if "3600" in body:
        monkeypatch.setattr(reward_functions, "HUNG_SECONDS", 0.5)
    (tmp_path / "r.py").write_text(f"import random, signal, time\ndef f(completions):\n {body}")
    functions = load_functions(["f"], reward_files([tmp_path / "r.py"]))
    replies = [Reply(Row("?", ""), [], text, ()) for text in ("a", "bb", "ccc")]
    result = reward_functions.check_functions(Manifest(), functions, replies)
    assert (result.verdict, found in result.detail) == (verdict, True)
