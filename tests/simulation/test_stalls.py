"""Ways in which one member, or a mishap, could hold a swarm up, and what the watchdog says of a wait."""

from dataclasses import replace

import pytest
from support.simulator.liars import Liar
from support.simulator.world import World

from dgrpo.node.errors import Halt
from dgrpo.node.protocol import effects
from dgrpo.node.protocol.membership.roster import LEAVE_PENALTY, PENALTY_ALLOWANCE
from dgrpo.node.protocol.messages.signed import Kind
from dgrpo.node.swarm.identity import short
from dgrpo.node.swarm.records import Score
from dgrpo.proto.v1 import swarm_pb2 as pb


def with_a_liar(*tricks, honest=3, **settings):
    world = World(min_members=honest + 1, **settings)
    hosts = [world.add() for _ in range(honest)]
    liar = world.add(conduct=Liar(however_many=honest < 3))
    world.run_rounds(2)
    liar.conduct.tricks = tricks
    return world, hosts, liar


def pause(world, *hosts):
    for host in hosts:
        host.stop()
        world.run_until(lambda host=host: host.exit)


def test_a_member_that_is_dripped_a_snapshot_replays_meanwhile_and_votes():
    world, (behind, *_), liar = with_a_liar(snapshot_every=2, max_missed=10)
    behind.crash()
    world.run_rounds(4)
    liar.conduct.tricks = ("drip", "claim pruned", "fall silent")
    # It hears only the liar at first, so that its offer is the one taken.
    world.network.partition([behind, liar])
    behind.start()
    world.run(3.5)
    assert world.observer.counts["downloads"] == 1
    world.network.heal()
    world.run_rounds(1)
    assert behind.is_member and not behind.logged("too slow")


def test_a_joiner_drops_a_source_that_drips():
    world = World(snapshot_every=30, min_members=4)
    for conduct in (None, None, None, Liar("drip")):
        world.add(conduct=conduct, keep_rounds=1)
    world.run_rounds(63)
    joiner = world.add()
    world.network.partition([joiner, world.hosts[3]], world.hosts[:3])
    world.run(1)
    world.network.heal()
    world.run_until(lambda: joiner.is_member)
    assert joiner.logged(f"{short(world.hosts[3].peer_id)} is too slow to send")


def test_a_joiner_that_has_gone_never_raises_the_quorum():
    world, honest, liar = with_a_liar("replay joins")
    applicant = world.add()
    applicant.crash_at(lambda effect: isinstance(effect, effects.Start) and applicant.is_member)
    world.run_until(lambda: not applicant.is_up)
    liar.conduct.tricks = ("replay joins", "fall silent")
    chain = honest[0].chain
    assert (len(chain.members), chain.quorum) == (5, 3)
    world.run_rounds(5)
    assert applicant.peer_id not in honest[0].chain.members


def test_a_liar_cannot_keep_the_request_of_an_applicant_that_has_gone_fresh():
    world, honest, liar = with_a_liar("replay joins")
    applicant = world.add()
    sent = applicant.conduct.sent
    applicant.conduct.sent = lambda message, peer: sent(message, peer) if peer == liar.peer_id else []
    world.run_until(lambda: liar.conduct.joins)
    applicant.crash()
    world.run_rounds(2)
    assert honest[0].logged(f"refused a message from {short(liar.peer_id)}: stranger")


def test_one_peers_denial_after_an_outage_ends_nothing():
    world, (returning, *_), liar = with_a_liar("deny")
    pause(world, returning)
    world.network.partition([returning, liar])
    returning.start()
    world.run(60)
    assert returning.is_up and returning.diagnosis.is_stuck
    world.network.heal()
    world.run_until(lambda: returning.is_member)


def seconds_for(world, hosts, rounds):
    began = world.now
    world.run_rounds(rounds, hosts)
    return world.now - began


def test_a_member_that_is_late_silent_silent_soon_costs_the_others_under_a_tenth():
    world, honest, liar = with_a_liar("dawdle", grace=30.0)
    liar.conduct.accepts_anything = liar.conduct.however_many = True
    world.run_rounds(40, honest)
    troubled = seconds_for(world, honest, 200)
    pause(world, liar)
    assert troubled < 1.1 * 10 * seconds_for(world, honest, 20)


# The cost is a fixed time for each block, and a shared round has two, so it is given more work.
@pytest.mark.parametrize("settings", [{"replicas": "all"}, {"grpo.prompts": 8}], ids=["unshared", "shared"])
def test_a_member_that_never_proposes_soon_costs_the_others_under_a_tenth(settings):
    world, honest, liar = with_a_liar("never propose", grace=30.0, **settings)
    world.run_rounds(24, honest)
    troubled = seconds_for(world, honest, 24)
    liar.conduct.tricks = ()
    assert troubled < 1.1 * seconds_for(world, honest, 24)


def test_a_member_that_leaves_and_rejoins_each_round_is_made_to_wait():
    world, honest, liar = with_a_liar("churn", honest=1)
    world.run_rounds(150, honest)
    assert 5 < world.observer.counts["joins"] <= 2 + (PENALTY_ALLOWANCE + 150) // LEAVE_PENALTY
    world.run_until(
        lambda: liar.is_up and liar.diagnosis and "can rejoin after round" in liar.diagnosis.advice
    )


@pytest.mark.parametrize("seed", range(10))
def test_one_cheat_of_three_is_evicted_within_five_rounds(seed):
    world = World(seed, min_members=3)
    # One honest member is the last to report.
    for options in ({}, {"slowness": 2}, {"conduct": Liar("forge", however_many=True)}):
        world.add(**options)
    world.hosts[2].conduct.accepts_anything = False
    world.run_rounds(5)
    assert world.hosts[0].chain.roster.evicted[world.hosts[2].peer_id] <= 5


@pytest.mark.parametrize("kind", [Kind.PROPOSAL, Kind.PREVOTE, Kind.PRECOMMIT], ids=lambda kind: kind.name)
def test_two_votes_or_proposals_are_a_strike(kind):
    world, honest, liar = with_a_liar()
    conduct = liar.conduct
    conduct.sent = lambda message, _: [message, *[conduct.other_version(message)] * (message.kind == kind)]
    world.run_until(lambda: liar.peer_id in honest[0].chain.roster.evicted)
    assert len(honest[0].logged("(equivocation)")) == 3


def misscoring(times):
    """Return a `verdict` hook that gets the first reward of that many verdicts wrong."""
    left = iter(range(times))

    def verdict(reached, _):
        if reached.scores and next(left, None) is not None:
            return replace(reached, scores=(Score(0.5), *reached.scores[1:]))
        return reached

    return verdict


@pytest.mark.parametrize("members", [2, 3])
@pytest.mark.parametrize("faulty", [0, 1])
def test_a_reward_that_differs_once_is_recovered_from(members, faulty):
    world = World(min_members=members)
    hosts = world.start(members)
    hosts[faulty].conduct.verdict = misscoring(members)
    world.run_rounds(3)
    assert members > 2 or hosts[0].logged("the rewards")


def test_a_reward_that_always_differs_halts_the_swarm_and_names_the_row():
    world = World(min_members=2)
    world.observer.allows_errors = True
    hosts = world.start(2)
    hosts[1].conduct.verdict = misscoring(10**6)
    world.run_until(lambda: all(host.exit for host in hosts))
    assert type(hosts[0].exit.error) is Halt
    assert "a completion of training row" in str(hosts[0].exit.error) and "0.5" in str(hosts[0].exit.error)


def test_a_joiner_that_is_too_slow_to_catch_up_is_told_why():
    world = World()
    world.start(1)
    world.run_rounds(15)
    joiner = world.add(slowness=8)
    world.run(60)
    assert not joiner.is_member and joiner.diagnosis.is_stuck
    assert "cannot catch up, as it takes 2.5 s for a round and the swarm 1." in joiner.diagnosis.advice

    joiner.slowness = 1
    world.run_until(lambda: joiner.is_member)
    world.run_rounds(1)
    assert not joiner.member.watchdog.is_too_slow


def test_a_node_that_follows_the_swarm_but_is_never_admitted_is_stuck():
    world = World()
    world.start(1)
    world.run_rounds(1)
    outsider = world.add()
    outsider.conduct.sent = lambda *_: []
    world.run(60)
    assert outsider.round > 30 and world.now - outsider.member.context.activity.since > 55
    assert outsider.diagnosis.is_stuck and "do not admit this node" in outsider.diagnosis.advice


def test_members_that_resume_before_the_last_to_pause_are_told_its_name_and_the_way_out():
    world = World(min_members=3)
    a, b, c = world.start(3)
    pause(world, a, b, c)
    a.start()
    b.start()
    world.run(30)
    for host in (a, b):
        assert host.diagnosis.is_stuck
        assert (
            f"start or reconnect {short(c.peer_id)}" in host.diagnosis.advice
            and "fork" in host.diagnosis.advice
        )
    c.start()
    world.run_until(lambda: a.is_member and b.is_member)


def test_a_member_whose_proposer_has_gone_does_not_say_that_it_waits_for_itself():
    world = World(min_members=2, grace=100.0)
    left, gone = world.start(2)
    gone.crash_at(lambda effect: isinstance(effect, effects.Send) and effect.message.kind == Kind.PROPOSAL)
    world.run_until(lambda: not gone.is_up)
    world.run(5)
    activity = left.member.context.activity
    assert "waiting for agreement" in activity.text and activity.peers == (gone.peer_id,)


def test_the_one_member_of_two_that_is_left_is_offered_a_fork():
    world = World(min_members=2)
    left, gone = world.start(2)
    gone.crash()
    world.run(10)
    assert left.diagnosis.is_stuck
    assert "1 of 2 members answer" in left.diagnosis.advice and "dgrpo-node fork" in left.diagnosis.advice


def test_a_round_that_does_not_end_although_all_answer_makes_a_member_stuck():
    world, (victim,), _ = with_a_liar("fall silent", honest=1)
    world.run(5)
    assert not victim.diagnosis.is_stuck
    world.run(100)
    assert victim.diagnosis.is_stuck and "the round does not end" in victim.diagnosis.advice


def test_a_node_that_catches_up_fetches_each_commit_about_once():
    world = World(min_members=4, snapshot_every=1000)
    members = world.start(4)
    world.run_rounds(60)
    joiner, served = world.add(), []

    def counting(caller, _, reply):
        if caller == joiner.peer_id and isinstance(reply, pb.PullReply):
            served.extend(reply.commits)
        return reply

    for member in members:
        member.conduct.answered = counting
    world.run_until(lambda: joiner.is_member)
    # A round whose update is shared has two.
    assert 2 * joiner.round <= len(served) <= 2.2 * joiner.round


def test_a_peer_that_runs_other_rules_is_refused_by_name():
    world = World()
    (founder,) = world.start(1)
    reply = founder.answer(founder.peer_id, pb.PullRequest(round=1))
    assert reply.denied and "version 1 of the rules, and the other 3; upgrade" in reply.cause
