"""A founder amends a simulated swarm, which the observer holds to a lone machine's weights."""

import pytest
from support.simulator.world import World

from dgrpo.node.errors import Finished
from dgrpo.node.protocol.chain.rules import CURRENT
from dgrpo.node.protocol.context import SERVING
from dgrpo.node.protocol.messages.amendment import Amendment
from dgrpo.node.protocol.messages.signed import Kind, sign
from dgrpo.node.protocol.messages.wire import Reason
from dgrpo.node.swarm.identity import short
from dgrpo.proto.v1 import swarm_pb2 as pb


def agree(world, **fields):
    founder = world.hosts[0]
    number = founder.amend(**fields).number
    world.run_until(lambda: founder.chain.amendments.next_number > number, "the amendment")
    return founder.chain.amendments.agreed[-1].round


def run_to_the_end(world, hosts):
    world.run_until(lambda: not any(host.is_up for host in hosts), "the hosts to end")
    assert [host.exit.error for host in hosts] == [None] * len(hosts)
    assert len({(host.round, host.replica.weights) for host in hosts}) == 1


@pytest.mark.parametrize("settings", [{}, {"replicas": "all"}, {"grpo.updates": 2, "spot_check_every": 3}])
def test_all_members_change_their_batch_in_one_round(settings):
    world = World(1, settings)
    hosts = world.start(4)
    for prompts, group in [(5, 2), (1, 6)]:
        agreed_in = agree(world, settings={"grpo.prompts": prompts, "grpo.group": group})
        world.run_rounds(3)
        for host in hosts:
            sizes = {
                chain.height.round: len(chain.progress.owners)
                for chain, _, _ in host.disk.ledger.history(world.genesis, agreed_in)
            }
            assert sizes[agreed_in] != sizes[agreed_in + 1] == prompts * group


@pytest.mark.parametrize("snapshot_every", [50, 2])
def test_a_member_that_was_away_learns_of_them_by_replay_or_from_a_snapshot(snapshot_every):
    world = World(2, snapshot_every=snapshot_every)
    founder, _, removed, _, away = world.start(5)
    away.crash()
    agree(world, settings={"grpo.prompts": 2})
    agree(world, remove=removed.peer_id)
    world.run_rounds(5, [founder])
    away.start()
    world.run_until(lambda: away.round >= founder.round and away.peer_id in founder.chain.voters)
    assert away.chain.amendments == founder.chain.amendments
    assert away.chain.roster.removed == founder.chain.roster.removed != {}
    assert bool(away.skipped_to) == (snapshot_every == 2)


def test_a_stop_ends_every_member_on_one_model():
    world = World(3)
    hosts = world.start(4)
    last = agree(world, stop_round=0)
    run_to_the_end(world, hosts)
    assert hosts[0].round == last


def test_a_later_stop_replaces_an_earlier_one():
    world = World(4)
    hosts = world.start(3)
    now = agree(world, stop_round=hosts[0].round + 8)
    agree(world, stop_round=now + 12)
    run_to_the_end(world, hosts)
    assert hosts[0].round == now + 12


@pytest.mark.parametrize("seed", range(4))
def test_a_member_that_missed_the_stop_gets_it_from_any_node_that_is_started_again(seed):
    world = World(seed)
    *others, away = world.start(4)
    away.crash()
    world.run_rounds(4)
    agree(world, stop_round=0)
    run_to_the_end(world, others)
    others[1].start()
    world.run(60)
    assert others[1].member.context.activity.text == SERVING
    away.start()
    run_to_the_end(world, [away])
    assert f"{short(away.peer_id)} has the last round" in others[1].log
    others[1].stop()
    run_to_the_end(world, [*others, away])


def test_the_others_stay_for_a_member_that_is_still_catching_up_at_the_stop():
    world = World(6, replicas="all")
    *others, late = world.start(4)
    late.crash()
    world.run_rounds(45)
    late.retention = late.retention.model_copy(update={"rounds": 0})
    late.start()
    agree(world, stop_round=0)
    assert late.round < others[0].round - 32
    run_to_the_end(world, [*others, late])


def test_a_removed_member_ends_and_cannot_come_back():
    world = World(7)
    *others, removed = world.start(4)
    last = agree(world, remove=removed.peer_id)
    world.run_until(lambda: not removed.is_up)
    assert isinstance(removed.exit.error, Finished)
    assert f"the founder removed this node after round {last}" in str(removed.exit.error)
    assert removed.disk.checkpoint[0] == last
    removed.start()
    world.run_rounds(3, others)
    assert not removed.is_up and len(others[0].chain.members) == 3
    reply = others[1].answer(removed.peer_id, pb.PullRequest(round=last + 1))
    assert reply.denied and "the founder removed this key" in reply.cause


def test_a_member_that_is_removed_while_paused_is_told_when_it_resumes():
    world = World(8)
    *others, paused = world.start(4)
    paused.stop()
    world.run_until(lambda: not paused.is_up)
    agree(world, remove=paused.peer_id)
    world.run_rounds(2)
    paused.start()
    world.run_until(lambda: not paused.is_up)
    assert "the founder removed this node" in str(paused.exit.error)
    assert paused.peer_id not in others[0].chain.members


def test_so_is_one_whose_rounds_have_been_pruned_since():
    world = World(8, snapshot_every=3)
    *others, away = world.start(4, keep_rounds=10)
    away.crash()
    agree(world, remove=away.peer_id)
    world.run_rounds(25)
    assert others[0].disk.ledger.first_round() > away.round + 1
    away.start()
    world.run_until(lambda: not away.is_up)
    assert "the founder removed this node" in str(away.exit.error)


@pytest.mark.parametrize(("is_removed", "most_graces"), [(True, 2), (False, 20)])
def test_a_peer_that_feigns_catching_up_holds_the_others_only_so_long(is_removed, most_graces):
    world = World(14)
    *others, liar = world.start(4)
    liar.crash()
    world.run_rounds(60)
    if is_removed:
        agree(world, remove=liar.peer_id)
    others[0].amend(stop_round=0)
    claimed = stopped_for = 0
    while any(host.is_up for host in others):
        for host in others:
            host.answer(liar.peer_id, pb.PullRequest(round=claimed, rules=CURRENT.version))
        world.run(world.manifest.grace)
        claimed, stopped_for = claimed + 1, stopped_for + others[0].chain.is_stopped
    assert stopped_for <= most_graces


def test_a_shorter_grace_shortens_the_wait_for_a_silent_member():
    def seconds_lost(grace):
        world = World(9, grace=40.0, replicas="all")
        *_, silent = world.start(4)
        agree(world, settings={"grace": grace})
        world.run_rounds(1)
        silent.crash()
        began = world.now
        world.run_rounds(2)
        return world.now - began

    assert seconds_lost(2.0) < 20 < 39 < seconds_lost(39.0)


def test_nobody_else_can_amend_or_keep_the_founders_request_alive():
    world = World(10)
    founder, member, other = world.start(3)
    member.amend(stop_round=0)
    body = Amendment(number=1, stop_round=0).encoded
    for key in (member.key, founder.key):
        message = sign(key, world.genesis.swarm, other.chain.height, Kind.AMENDMENT, body)
        reply = other.answer(member.peer_id, pb.PushRequest(messages=[message.to_wire()]))
        assert reply.refusals == [Reason.STRANGER]
    world.run_rounds(5)
    assert not founder.chain.amendments.agreed


def test_a_request_that_is_not_repeated_lapses():
    world = World(11)
    founder, other = world.start(2)
    other.crash()
    world.run(10)
    founder.amend(stop_round=0)
    world.run(2)
    founder.crash()
    world.run(10)
    founder.start()
    other.start()
    world.run_rounds(3)
    assert not founder.chain.amendments.agreed


def test_proposers_who_leave_an_amendment_out_only_delay_it():
    world = World(12)
    _, *censors = world.start(4)
    for host in censors:
        host.member.inbox.amendment.admissible = lambda *_: None
    asked_in = world.observer.last_round + 1
    assert agree(world, remove=censors[0].peer_id) <= asked_in + 4


def test_settings_may_change_before_the_first_round():
    world = World(13, min_members=2)
    founder = world.add()
    founder.amend(settings={"grpo.prompts": 2})
    world.run(20)
    world.add()
    world.run_rounds(2)
    assert founder.chain.amendments.agreed[0].round == 0
