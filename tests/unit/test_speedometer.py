"""Which rounds count towards a node's speed, and when it can tell what they would take it alone."""

import pytest
from support.trainers import small_trainer

from dgrpo.node.daemon.speedometer import Speedometer
from dgrpo.node.metrics.measures import Timing
from dgrpo.node.protocol.chain.pieces import Piece
from dgrpo.node.round.batching import Entry
from dgrpo.node.swarm.deal import round_slots
from dgrpo.node.swarm.records import Score


@pytest.fixture(scope="module")
def trainer():
    made = small_trainer()
    slots = round_slots(made.manifest, 1, len(made.dataset.training))
    drawn = made.complete([each.row for each in slots], [each.seed for each in slots])
    made.last_entries = [
        Entry(slot, "", each, Score(slot.sample)) for slot, each in zip(slots, drawn, strict=True)
    ]
    return made


@pytest.fixture
def play(trainer):
    meter, own = Speedometer(trainer), trainer.last_entries[::2]

    def one_round(seconds, members=4, *, samples=True, computes=True, keeps_up=True):
        if samples:
            meter.sampled(tuple(each.slot for each in own), [each.completion for each in own], 100.0)
        with meter.computing([Piece(range(1))] if computes else [], 0), meter.updating(2 * (members > 2)):
            pass
        timing = Timing(seconds={"other": seconds}, cpu_seconds={})
        return meter.end_round(timing, members, keeps_up=keeps_up)

    return one_round


def test_only_rounds_that_were_played_with_the_present_roster_count(play):
    assert play(900) is None
    play(40)
    play(0.1, samples=False, computes=False, keeps_up=False)
    speed = play(60)
    assert (speed.rounds, speed.round_seconds, speed.speedup) == (2, 50, speed.alone_seconds / 50)
    assert speed.alone_seconds >= 100
    assert play(900, 1) is None
    assert play(7, 1).model_dump() == {
        "phases": {"other": 7},
        "rounds": 1,
        "round_seconds": 7,
        "alone_seconds": None,
        "speedup": None,
    }


def test_a_member_without_work_goes_by_the_last_that_it_had(play):
    idle = {"samples": False, "computes": False}
    play(5, **idle)
    assert (play(5, **idle).round_seconds, play(5, computes=False).speedup) == (5, None)
    play(5)
    assert play(5, **idle).speedup >= 20


def test_an_update_that_is_not_shared_needs_no_piece_to_be_known(play):
    play(5, 2, computes=False)
    assert play(5, 2, computes=False).alone_seconds >= 100
