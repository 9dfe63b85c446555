"""Each member's share of the work, who is called slow, and the question that is kept of a round."""

from types import SimpleNamespace

import pytest
from support.shown_homes import ME, OTHERS, PEERS, summary

from dgrpo.node.daemon import stopwatch
from dgrpo.node.daemon.notebook import widest_group
from dgrpo.node.daemon.workload import WINDOW_ROUNDS, Workload
from dgrpo.node.metrics.measures import Tally, Timing
from dgrpo.node.metrics.samples import KEPT_CHARACTERS
from dgrpo.node.swarm.records import Completion, Score
from dgrpo.node.tasks.task import Row


def timed(at, waits, **changes):
    timing = Timing(seconds={"other": 10.0}, cpu_seconds={}, waited_for=dict(zip(OTHERS, waits, strict=True)))
    return summary(at, timing=timing, **changes)


@pytest.mark.parametrize(
    ("waits", "slow"),
    [((2, 2, 2), []), ((1, 0, 0), []), ((1, 6, 1), [1]), ((3, 0.5, 4), [2, 0])],
)
def test_only_a_member_that_stands_out_is_called_slow(waits, slow):
    workload = Workload(ME)
    workload.count(timed(1, waits))
    found = [(each.peer_id, each.fraction) for each in workload.work().slowed_by]
    assert found == [(OTHERS[each], waits[each] / 10) for each in slow]


def test_shares_and_lateness_are_of_the_latest_rounds():
    tallies = [Tally(completions=6), Tally(completions=2), Tally(missing=4), Tally(completions=4, rejected=4)]
    workload = Workload(ME)
    assert workload.work() is None
    workload.count(summary(1, senders=dict(zip(PEERS, tallies, strict=True)), computed={ME: 8, OTHERS[0]: 8}))
    work = workload.work()
    assert (list(work.sampled.values()), work.computed) == ([0.75, 0.25, 0, 0], {ME: 0.5, OTHERS[0]: 0.5})
    assert [(each.peer_id, each.late_rounds) for each in work.slowed_by] == [(OTHERS[1], 1)]
    for at in range(WINDOW_ROUNDS):
        workload.count(summary(at + 2))
    assert (workload.work().sampled, workload.work().slowed_by) == (dict.fromkeys(PEERS, 0.25), [])


def test_a_wait_is_divided_among_the_awaited_and_own_work_is_no_wait(monkeypatch):
    clock, watch = [0.0], stopwatch.Stopwatch()
    monkeypatch.setattr(stopwatch, "_now", lambda: (clock[0], 0.0))
    watch.wait_for(["a", "b"])
    with watch.timing("checking"):
        clock[0] += 5
    clock[0] += 2
    watch.wait_for(["b"])
    clock[0] += 3
    watch.wait_for([])
    clock[0] += 1
    lap = watch.lap()
    assert (lap.seconds, lap.waited_for) == ({"checking": 5, "other": 6}, {"a": 1, "b": 4})
    assert watch.lap().waited_for == {}


def test_the_kept_question_is_the_one_whose_accepted_answers_differ_most():
    def entry(prompt, text, *score):
        slot, completion = SimpleNamespace(prompt=prompt), Completion(prompt, text, ())
        return SimpleNamespace(slot=slot, sender=ME, completion=completion, score=Score(*score))

    long = "a" * KEPT_CHARACTERS + "the end"
    entries = [entry(0, "x", 1.0), entry(0, "refused", -9.0, ("judge",)), entry(0, "unscored", None)]
    entries += [entry(1, "worst", -0.5), entry(1, long, 0.5), entry(1, "middle", 0.0)]
    trainer = SimpleNamespace(last_entries=entries, row=lambda number: Row(f"question {number}", ""))
    best, worst = widest_group(trainer, 1).answers
    assert (best.question, best.reward, worst.text) == ("question 1", 0.5, "worst")
    assert best.text.endswith("the end") and len(best.text) < len(long)
    trainer.last_entries = entries[:3]
    assert [each.text for each in widest_group(trainer, 1).answers] == ["x"]
    trainer.last_entries = []
    assert widest_group(trainer, 1) is None
