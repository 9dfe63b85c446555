"""Liars who are left alone with a swarm, and what a returning member trusts."""

from dataclasses import replace

import pytest
from support.simulator.liars import Liar
from support.simulator.model import trained_alone
from support.simulator.world import World

from dgrpo.node.errors import Halt, InputError
from dgrpo.node.protocol.effects import Append, Exit
from dgrpo.node.protocol.sync.trust import Trust
from dgrpo.node.store.retention import HOLD_TIMES
from dgrpo.proto.v1 import swarm_pb2 as pb


def swarm(honest, liars=0, keep_rounds=5000, **settings):
    """Return a world, its honest hosts and its liars, which behave until they are given tricks."""
    world = World(snapshot_every=3, min_members=honest + liars, admission="open", **settings)
    world.observer.allows_errors = True
    hosts = [world.add(keep_rounds=keep_rounds) for _ in range(honest)]
    hosts += [world.add(conduct=Liar(however_many=True)) for _ in range(liars)]
    world.run_rounds(3)
    return world, hosts[:honest], hosts[honest:]


def pause(world, *hosts):
    for host in hosts:
        host.stop()
        world.run_until(lambda host=host: host.exit)
        assert host.exit == Exit()


def poison(world, liars, *tricks, rounds=12):
    for liar in liars:
        liar.conduct.tricks = ("forge", *tricks)
    goal = liars[0].round + rounds
    world.run_until(lambda: liars[0].round >= goal)


def assert_whole(world, host, round_number):
    """It has skipped nothing, and has the clean weights."""
    clean = next(each for at, each in enumerate(trained_alone(world.manifest, {})) if at == host.round)
    assert host.round >= round_number and host.replica.weights == clean
    assert host.disk.ledger.first_round() == 0 and not host.skipped_to


@pytest.mark.parametrize("returning", range(3))
def test_a_member_that_returns_to_a_lone_liar_replays_finds_the_false_round_and_stops(returning):
    world, honest, liars = swarm(3, 1)
    pause(world, *honest)
    poison(world, liars)
    victim, left_at = honest[returning], honest[returning].round
    victim.start()
    world.run_until(lambda: victim.exit)
    assert type(victim.exit.error) is Halt and "is false" in str(victim.exit.error)
    assert_whole(world, victim, left_at)


def test_a_liar_that_brings_its_own_keys_and_claims_to_have_pruned_gains_nothing():
    world, honest, liars = swarm(2, 1, max_missed=1)
    first, second = honest
    world.network.partition([first])
    world.run_until(lambda: len(second.chain.members) == 2)
    # With two left, a report that leaves out the other's contribution gets that one dropped too.
    liars[0].conduct.tricks = ("omit", "deny")
    world.run_until(lambda: liars[0].chain.members == (liars[0].peer_id,))
    world.network.partition(honest)
    liars[0].conduct.tricks = ()
    liars += world.start(3, make_conduct=lambda: Liar(however_many=True))
    poison(world, liars, "claim pruned")
    reached = [host.round for host in honest]
    world.network.heal()
    world.run(40)
    for host, round_number in zip(honest, reached, strict=True):
        assert "--trust" in (str(host.exit.error) if host.exit else host.diagnosis.advice)
        assert_whole(world, host, round_number)


@pytest.mark.parametrize("replicas", ["auto", "all"])
def test_two_liars_of_four_plant_weights_unless_replicas_is_all_and_never_destroy_history(replicas):
    world, honest, liars = swarm(2, 2, replicas=replicas)
    victim = honest[0]
    pause(world, *honest)
    poison(world, liars, "claim pruned")
    world.observer.trained = lambda *_: None
    left_at = victim.round
    victim.start()
    world.run(40)
    if replicas == "all":
        assert "--trust" in (str(victim.exit.error) if victim.exit else victim.diagnosis.advice)
        assert_whole(world, victim, left_at)
    else:
        assert victim.skipped_to and victim.disk.set_aside[0] == left_at


def test_replaying_does_not_change_the_trusted_roster():
    world, (stayer, goer, third), _ = swarm(3)
    pause(world, goer)
    trusted = goer.disk.ledger.trust()
    world.start(2)
    world.run_rounds(2)
    goer.last_round = stayer.round - 1
    goer.start()
    world.run_until(lambda: goer.exit)
    assert len(goer.chain.members) == 4
    assert goer.disk.ledger.trust() == trusted and set(trusted.roster) == {
        each.peer_id for each in (stayer, goer, third)
    }


def test_a_member_that_returns_skips_on_the_word_of_two_that_it_knew():
    world, (goer, *_), _ = swarm(3)
    pause(world, goer)
    left_at = goer.round
    world.run_rounds(60)
    goer.start()
    world.run_until(lambda: goer.is_member)
    assert goer.skipped_to > left_at + 50 and goer.disk.set_aside[0] >= left_at


@pytest.mark.parametrize("settings", [{}, {"slack": 0.05}], ids=["exact", "slack"])
def test_a_lone_member_keeps_the_rounds_since_its_friend_left(settings):
    world, (stayer, goer), _ = swarm(2, keep_rounds=6, **settings)
    stayer.rounding, goer.rounding = (1, 2) if settings else (0, 0)
    pause(world, goer)
    world.start(1, keep_rounds=6, rounding=3 if settings else 0)
    # Or the newcomer's invite would hold those rounds.
    stayer.disk.invited = None
    world.run_rounds(13)
    assert world.observer.counts["anchors"] >= 3 * bool(settings)
    goer.start()
    world.run_until(lambda: goer.is_member)
    assert not goer.skipped_to
    world.run_rounds(12)
    assert stayer.disk.ledger.first_round() > stayer.round - 11


@pytest.mark.parametrize("way", ["invite", "digest"])
def test_after_a_gap_past_the_cap_a_node_asks_for_trust_and_goes_on_once_given_it(way):
    world, (stayer, goer), _ = swarm(2, keep_rounds=5)
    pause(world, goer)
    left_at = goer.round
    world.run_rounds(HOLD_TIMES * 5 + 5)
    goer.start()
    world.run_until(lambda: goer.exit)
    assert isinstance(goer.exit.error, InputError)
    assert "fresh invite" in str(goer.exit.error) and "--trust" in str(goer.exit.error)
    assert goer.round == left_at

    if way == "invite":
        goer.invite = stayer.make_invite()
        # The snapshot that it names outlasts the two that are usually kept, and the cap.
        world.run_rounds(HOLD_TIMES * 5 + 5)
    else:
        goer.trusted_digest, _ = stayer.sync_point
    goer.start()
    world.run_until(lambda: goer.is_member)
    assert goer.disk.set_aside == [left_at]


def test_a_state_from_the_middle_of_a_round_is_refused_although_honest_reports_sign_it():
    world = World(snapshot_every=10, min_members=5)
    _, victim, *_ = [world.add() for _ in range(4)]
    liar = world.add(conduct=Liar())
    world.run_rounds(3)
    pause(world, victim)
    world.run_until(lambda: liar.round >= 25)
    liar.conduct.tricks = ("offer a later pass",)
    world.run_until(lambda: liar.round >= 33)
    world.network.partition([victim, liar])
    victim.start()
    world.run(2)
    world.network.heal()
    world.run_until(lambda: victim.is_member)
    assert victim.logged("refused a message from")


def test_a_block_that_would_make_the_ledger_unreadable_is_never_stored():
    world, honest, (liar,) = swarm(3, 1)
    pause(world, *honest)
    liar.member.inbox.chain.roster.departed["nobody"] = 0
    world.run_until(lambda: liar.round >= honest[-1].round + 3)
    (victim := honest[-1]).start()
    world.run_until(lambda: victim.exit)
    assert "too few of its reports sign the state" in str(victim.exit.error)
    assert victim.disk.ledger.chain(world.genesis).height.round == victim.round + 1


def test_an_old_block_with_a_nodes_own_work_does_not_undo_a_fresh_invite():
    world, (stayer, victim, _), _ = swarm(3)
    victim.crash_at(lambda effect: isinstance(effect, Append))
    world.run_until(lambda: not victim.is_up)
    world.start(1)
    world.run_rounds(2)
    victim.invite, victim.last_round = stayer.make_invite(), victim.round + 2
    victim.start()
    world.run_until(lambda: victim.exit)
    assert victim.disk.ledger.trust() == victim.invite.trust


def test_keys_outside_the_trusted_roster_cannot_make_a_joiner_give_up():
    world, honest, (liar,) = swarm(3, 1)
    (former,) = world.start(1, make_conduct=lambda: Liar(however_many=True), keep_rounds=0)
    for host in world.hosts:
        host.slowness = 100
        host.conduct.answered = host.conduct.answered if host in honest else far_ahead
    joiner = world.add(
        invite=replace(world.invite, trust=Trust(1, tuple(each.peer_id for each in (*honest, liar))))
    )
    world.run(100)
    assert joiner.is_up and former.is_up


def far_ahead(caller, request, reply):
    if isinstance(reply, pb.PullReply):
        return pb.PullReply(round=10**6, first_round=10**6, rules=reply.rules)
    return reply
