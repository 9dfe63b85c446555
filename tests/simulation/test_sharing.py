"""The shared update: who computes what, what settles it, and what a member takes on trust."""

import pytest
from support.simulator.liars import Liar
from support.simulator.world import World

from dgrpo.node.errors import Halt
from dgrpo.node.protocol import effects, jobs
from dgrpo.node.protocol.messages.signed import Kind

COMPUTED, FETCHED = "pieces computed in place of a fetch", "sums fetched"


def swarm(honest, *liars, **settings):
    world = World(min_members=honest + len(liars), **{"grpo.prompts": 8, "grpo.group": 2} | settings)
    hosts = [world.add(conduct=conduct) for conduct in [None] * honest + list(liars)]
    return world, hosts


def seconds_for(world, rounds, hosts):
    world.run_rounds(1, hosts)
    began, first = world.now, world.observer.last_round
    world.run_rounds(rounds, hosts)
    return (world.now - began) / (world.observer.last_round - first)


def starts_its_pieces(effect):
    return isinstance(effect, effects.Start) and isinstance(effect.job, jobs.ComputePieces)


def steps_of(host):
    history = host.disk.ledger.history(host.world.genesis)
    return [step for chain, commit, _ in history if (step := chain.settlement(commit.block).step)]


@pytest.mark.parametrize(("members", "replicas"), [(2, 1), (3, "auto"), (4, 1), (4, 3), (5, 4), (7, "auto")])
def test_members_fetch_what_they_do_not_compute_and_end_on_one_members_weights(members, replicas):
    # The observer compares every round's weights with a lone machine's.
    world, hosts = swarm(members, replicas=replicas, **{"grpo.updates": 2})
    world.run_rounds(2)
    signers = {"auto": 2 + (members > 6)}.get(replicas, replicas)
    assert {len(piece.signers) for step in steps_of(hosts[0]) for piece in step} == {signers}
    assert world.observer.counts[FETCHED] and not world.observer.counts[COMPUTED]


@pytest.mark.parametrize("settings", [{"replicas": "all"}, {"replicas": 4}, {"arithmetic": "native"}])
def test_a_round_that_is_not_shared_has_one_block(settings):
    world, _ = swarm(4, **settings)
    world.run_rounds(2)
    assert not any(height.pass_number for height in world.observer.blocks)


@pytest.mark.parametrize("tricks", [("false sum",), ("accuse",), ("forge", "cover up")], ids=" and ".join)
@pytest.mark.parametrize(("honest", "liars"), [(3, 1), (6, 2)])
def test_liars_that_agree_on_a_false_result_are_evicted(tricks, honest, liars):
    world, hosts = swarm(honest, *(Liar(*tricks) for _ in range(liars)))
    world.run_rounds(4)
    assert hosts[0].chain.roster.evicted.keys() == {each.peer_id for each in hosts[honest:]}


@pytest.mark.parametrize("trick", ["false scores", "false inputs", "withhold results"])
def test_a_member_whose_results_never_count_is_dropped_without_a_strike(trick):
    world, hosts = swarm(3, Liar(trick))
    world.run_rounds(3)
    assert hosts[3].peer_id in hosts[0].chain.roster.departed and not world.observer.counts["strikes"]
    assert hosts[0].logged("of its pieces unsettled")


@pytest.mark.parametrize("trick", ["withhold sums", "corrupt", "drip"])
def test_a_sum_that_its_only_signer_will_not_give_is_computed(trick):
    world, _ = swarm(3, Liar(trick), replicas=1)
    world.run_rounds(3)
    assert world.observer.counts[COMPUTED] >= 3


def test_a_member_that_dies_with_its_piece_is_replaced_within_the_round():
    world, hosts = swarm(4)
    world.run_rounds(1)
    hosts[3].crash_at(starts_its_pieces)
    world.run_until(lambda: not hosts[3].is_up)
    world.run_rounds(1)
    assert world.observer.counts["escalations"] == 1 and not world.observer.counts["strikes"]


def test_members_that_restart_between_two_steps_lose_their_sums_and_go_on():
    world, hosts = swarm(4, **{"grpo.updates": 3})
    world.run_rounds(1)
    for host in hosts:
        host.crash_at(
            lambda each, host=host: (
                isinstance(each, effects.Send)
                and each.message.kind == Kind.RESULTS
                and host.chain.sharing.step == 1
            )
        )
    world.run_until(lambda: sum(host.is_up for host in hosts) < 3)
    for host in hosts:
        host.crash()
        host.start()
    world.run_rounds(2)
    assert world.observer.counts[COMPUTED] and not world.observer.counts["strikes"]


def test_a_swarm_with_nobody_left_to_settle_a_piece_halts_and_names_it():
    world, hosts = swarm(1, *(Liar(trick, however_many=True) for trick in ("false sum", "false inputs")))
    world.observer.allows_errors = True
    world.run_until(lambda: hosts[0].exit)
    error = hosts[0].exit.error
    assert type(error) is Halt and "differ on the piece of unit" in str(error) and hosts[0].round == 0


def test_a_member_that_computed_otherwise_votes_against_a_false_result_and_halts_on_it():
    world, hosts = swarm(1, *(Liar("false sum", however_many=True) for _ in range(3)), replicas=3)
    world.observer.allows_errors = world.observer.is_outnumbered = True
    world.run_until(lambda: hosts[0].exit)
    assert "signed a false result for the piece" in str(hosts[0].exit.error)
    assert hosts[0].logged("voting against a block") and hosts[0].disk.barred == str(hosts[0].exit.error)


def test_a_spot_check_halts_a_member_that_was_given_false_sums():
    world, hosts = swarm(3, Liar("false sum", however_many=True), replicas=1, spot_check_every=2)
    world.observer.allows_errors = world.observer.is_outnumbered = True
    world.run_until(lambda: any(host.exit for host in hosts))
    (error, *_) = [host.exit.error for host in hosts if host.exit]
    assert type(error) is Halt and "a spot check has failed" in str(error) and hosts[3].peer_id in str(error)


def test_each_member_spot_checks_one_piece_in_every_so_many_rounds():
    world, _ = swarm(4, spot_check_every=3)
    world.run_until(lambda: world.observer.last_round >= 7)
    assert world.observer.counts["spot checks"] == 4 * 2


def test_a_joiner_catches_up_on_sums_only_if_it_trusts_those_who_agreed_on_them():
    world, _ = swarm(4)
    world.run_rounds(6)
    (trusting,) = world.start(1)
    assert not trusting.skipped_to and not world.observer.counts[COMPUTED]
    # The founder's first invite names nobody else.
    world.start(1, invite=world.invite)
    assert world.observer.counts[COMPUTED] >= 2 * 6


def test_a_member_that_returns_to_liars_of_another_roster_takes_none_of_their_sums():
    world, hosts = swarm(3, Liar(however_many=True), admission="open")
    world.observer.allows_errors = True
    world.run_rounds(2)
    for host in hosts[:3]:
        host.stop()
        world.run_until(lambda host=host: host.exit)
    liars = [hosts[3], *world.start(2, make_conduct=lambda: Liar(however_many=True))]
    for liar in liars:
        liar.conduct.tricks = ("false sum",)
    world.run_rounds(3, liars)
    hosts[0].start()
    world.run_until(lambda: hosts[0].exit)
    assert "is false" in str(hosts[0].exit.error) and "signed a false result" in str(hosts[0].exit.error)
    # It may yet find the honest members.
    assert not hosts[0].disk.barred


@pytest.mark.parametrize("slowness", [10, 40])
def test_a_joiner_that_is_far_slower_takes_no_work_and_holds_nobody_up(slowness):
    settings = {"grpo.prompts": 32, "grpo.group": 8, "grace": 100.0, "spot_check_every": 1000}
    world, hosts = swarm(4, **settings)
    without = seconds_for(world, 3, hosts)
    slow, began, first = world.add(slowness=slowness), world.now, world.observer.last_round
    world.run_until(lambda: slow.is_member)
    world.run_rounds(6, hosts)
    assert (world.now - began) / (world.observer.last_round - first + 1) < 1.05 * without
    assert slow.is_member and slow.round >= hosts[0].round - 1 and not world.observer.counts[COMPUTED]
    assert all(slow.peer_id not in piece.results for step in steps_of(slow) for piece in step)


def test_a_member_that_samples_fast_and_computes_slowly_soon_gets_less_and_is_not_dropped():
    world, hosts = swarm(5, **{"grpo.prompts": 32})
    world.run_rounds(2)
    hosts[4].gradient_slowness = 13
    world.run_rounds(10, hosts[:4])
    assert not world.observer.counts["drops"] and world.observer.counts["escalations"] <= 2


def test_pieces_that_cost_nothing_do_not_shorten_the_wait_for_those_that_do():
    world, hosts = swarm(4, grace=0.2)
    for host in hosts:
        host.gradient_slowness = 0.001
    world.run_rounds(3)
    hosts[0].gradient_slowness = 8
    world.run_rounds(2)
    assert not world.observer.counts["escalations"]


def longest_round(world, rounds, hosts):
    seconds = []
    for _ in range(rounds):
        began = world.now
        world.run_rounds(1, hosts)
        seconds.append(world.now - began)
    return max(seconds)


@pytest.mark.parametrize("shares", ["speed", "equal"])
@pytest.mark.parametrize("work", ["sampling", "computing its pieces"])
def test_a_member_that_was_frozen_at_work_does_not_take_that_for_its_pace(work, shares):
    world, (frozen, gone, *others) = swarm(4, grace=1.0, shares=shares)
    world.run_rounds(2)
    while not frozen.member.context.activity.text.startswith(work):
        world.run(0.01)
    gone.crash()
    frozen.freeze(100)
    world.run(100)
    # No round ends without its report, which it gives only when it has stopped waiting for the other.
    assert longest_round(world, 3, [frozen, *others]) < 15
    assert others[0].chain.share_of(frozen.peer_id)


def test_a_member_that_is_too_slow_for_work_waits_for_a_silent_one_as_the_others_do():
    world, (slow, gone, *others) = swarm(4, grace=1.0)
    slow.slowness = 20
    world.run_rounds(4)
    assert not others[0].chain.share_of(slow.peer_id)
    gone.crash()
    assert longest_round(world, 3, others) < 15


def test_a_member_that_returns_untimed_does_not_wait_by_the_speeds_of_those_that_were_late():
    settings = {"grpo.prompts": 4, "grpo.group": 4, "topology": "vertical"}
    world, (returning, gone, *others) = swarm(4, grace=1.0, max_missed=100, **settings)
    world.run_rounds(2)
    returning.crash_at(starts_its_pieces)
    world.run_rounds(4, others)
    gone.crash()
    returning.start()
    assert longest_round(world, 5, others) < 15
    assert not returning.member.parts.pace.seconds_per_slot


def test_slow_members_spot_check_no_piece_that_is_far_more_than_they_were_dealt():
    world, hosts = swarm(4, spot_check_every=1, grace=100.0, **{"grpo.prompts": 32})
    for host in hosts[2:]:
        host.slowness = 50
    world.run_rounds(3)
    before = world.observer.counts["spot checks"]
    world.run_rounds(2)
    assert world.observer.counts["spot checks"] == before


def test_a_member_that_has_become_fast_gets_work_again():
    world, hosts = swarm(4)
    hosts[3].slowness = 8
    world.run_rounds(3)
    assert not hosts[0].chain.share_of(hosts[3].peer_id)
    hosts[3].slowness = 1
    world.run_until(lambda: hosts[0].chain.share_of(hosts[3].peer_id) == 4)
    assert world.observer.last_round < 20


def test_an_idle_member_that_has_gone_is_dropped_and_never_waited_for():
    world, hosts = swarm(5, grace=100.0)
    hosts[4].slowness = 30
    world.run_rounds(2)
    hosts[4].crash()
    assert seconds_for(world, 3, hosts[:4]) < 2 and hosts[4].peer_id not in hosts[0].chain.members


def test_over_a_link_that_is_slower_than_computing_sharing_costs_no_more_than_not_sharing():
    times = {}
    for replicas in ("auto", "all"):
        world, hosts = swarm(4, replicas=replicas, **{"grpo.prompts": 32})
        for host in hosts:
            host.seconds_per_sum = 60
        world.run_rounds(1)
        times[replicas] = seconds_for(world, 3, hosts)
    assert times["auto"] <= times["all"]
