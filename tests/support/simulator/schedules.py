"""Random schedules: a swarm of 1 to 10 members goes through troubles, and must go on once they end."""

from collections import Counter
from random import Random

from dgrpo.node.protocol import effects
from dgrpo.node.protocol.consensus.quorum import tolerated_liars
from support.simulator.liars import TRICKS, Liar
from support.simulator.world import World

KINDS = [
    {},
    {},
    {},
    {"topology": "vertical"},
    {"shares": "equal"},
    {"defenses": []},
    {"replicas": "all"},
    {"replicas": 3},
    {"grpo.updates": 2, "spot_check_every": 2},
    {"defenses": ["seed", "outlier"], "spot_check_every": 1},
    {"slack": 0.05},
    {"heterogeneous": True, "defenses": []},
    {"alarm.action": "halt", "alarm.window": 10, "snapshot_every": 10},
]
DURABLE = (effects.Store, effects.Send, effects.Append, effects.SkipTo, effects.Prune, effects.StoreTrust)


def play(seed, most_members=10):
    """Play the schedule of this seed, and return its world. Raises Violation."""
    random = Random(f"schedule {seed}")
    # Small swarms more often, since they cost less and have more edge cases.
    size = random.choices(range(1, most_members + 1), [2, 3, 3, 6, 4, 2, 3, 1, 1, 1][:most_members])[0]
    first = random.randint(1, size)
    settings = {"min_members": random.randint(1, first), "snapshot_every": random.choice((2, 3, 5, 50))}
    world = World(seed, settings | {"max_missed": random.choice((1, 3))} | random.choice(KINDS))
    if world.manifest.alarm.action == "halt":
        world.alarm_round = random.randint(3, 30)
    liars = random.sample(range(1, size), random.randint(0, tolerated_liars(size)))

    def add():
        tricks = random.sample(TRICKS, random.randint(1, 4))
        world.add(
            conduct=Liar(*tricks, chance=random.choice((0.2, 1))) if len(world.hosts) in liars else None,
            slowness=random.choice((1, 1, 1, 1.3)),
            rounding=random.randint(-2, 2) if world.manifest.slack else 0,
            keep_rounds=random.choice((0, 10, 10, 5000)),
        )

    for _ in range(first):
        add()
    for _ in range(random.randint(4, 14)):
        world.run(random.expovariate(1 / 4))
        if seed % 5 == 3:
            _amend(world, random)
        if len(world.hosts) < size and random.random() < 0.4:
            add()
        else:
            random.choice(TROUBLES)(world, random)
    while len(world.hosts) < size:
        add()
    _recover(world)
    return world


def play_outnumbered(seed):
    """Play a schedule in which liars are too many, or are left alone. Raises Violation."""
    random = Random(f"outnumbered {seed}")
    size, replicas = random.randint(2, 6), random.choice(("auto", "all"))
    settings = {
        "min_members": size,
        "snapshot_every": random.choice((2, 3)),
        "max_missed": random.choice((1, 3)),
    }
    world = World(seed, settings, replicas=replicas, admission="open")
    world.observer.is_outnumbered = True
    liars = random.sample(range(size), random.randint(tolerated_liars(size) + 1, size - 1))
    for place in range(size):
        world.add(
            conduct=Liar(however_many=True) if place in liars else None,
            keep_rounds=random.choice((0, 10, 5000)),
        )
    world.run(5)
    for _ in range(random.randint(2, 4)):
        # The honest are away while the liars train, and come back to whatever they are told.
        for host in world.honest:
            random.choice((host.stop, host.stop, host.crash, lambda: None))()
        world.run(random.uniform(2, 6))
        plot = random.sample(("forge", "claim pruned", "omit"), 2)
        for host in (world.hosts[place] for place in liars):
            host.conduct.tricks = (*plot, *random.sample(TRICKS, random.randint(0, 1)))
        random.choice(TROUBLES)(world, random)
        world.run(random.uniform(4, 12))
        world.network.heal()
        for host in world.hosts:
            if not host.is_up:
                host.start()
        world.run(random.uniform(4, 10))
    for host in world.honest:
        # It raises if any of the ledger is unreadable.
        list(host.disk.ledger.history(world.genesis))
        held = {0, host.disk.ledger.chain(world.genesis).height.round - 1, *host.disk.set_aside}
        world.observer.require(max(held) >= host.last_checked, f"{host} has lost its last round")
    world.observer.counts = Counter(
        {"outnumbered schedules": 1, "skips while outnumbered": world.observer.counts["skips"]}
    )
    return world


def play_any(seed):
    """Play an outnumbered schedule for one seed in five, and an ordinary one for the others."""
    return play_outnumbered(seed) if seed % 5 == 4 else play(seed)


def _amend(world, random):
    sizes = {"grpo.prompts": random.randint(1, 6), "grpo.group": random.randint(2, 6)}
    world.hosts[0].amend(settings=random.choice((sizes, sizes, {"grace": random.choice((1.5, 6.0))})))


def _up(world, random):
    return random.choice([host for host in world.hosts if host.is_up] or world.hosts)


def _crash(world, random):
    _up(world, random).crash()


def _crash_at_an_effect(world, random):
    """Crash each of a few hosts before an effect of one kind, and start it again at once."""
    for host in {_up(world, random): None for _ in range(2)}:
        kind, chance = random.choice((*DURABLE, object)), random.choice((0.2, 1))

        def is_fatal(effect, host=host, kind=kind, chance=chance):
            if fatal := isinstance(effect, kind) and random.random() < chance:
                world.after(random.uniform(0.5, 4), lambda: _restart(host))
            return fatal

        host.crash_at(is_fatal)


def _power_cut(world, random):
    for host in world.hosts:
        host.crash()
        world.after(random.uniform(1, 5), lambda host=host: _restart(host))


def _pause(world, random):
    _up(world, random).stop()


def _resume(world, random):
    for host in world.hosts:
        if random.random() < 0.7:
            _restart(host)


def _partition(world, random):
    hosts = random.sample(world.hosts, len(world.hosts))
    world.network.partition(hosts[: random.randint(1, max(1, len(hosts) // 2))])


def _bad_links(world, random):
    world.network.loss = random.choice((0.05, 0.3))
    world.network.delay = (0.005, random.choice((0.1, 0.8, 3)))


def _heal(world, random):
    world.network.heal()


def _slow_down(world, random):
    host = _up(world, random)
    host.slowness = random.choice((5, 30))
    world.after(random.uniform(5, 20), lambda: setattr(host, "slowness", 1))


TROUBLES = [
    _crash,
    _crash_at_an_effect,
    _crash_at_an_effect,
    _power_cut,
    _pause,
    _resume,
    _resume,
    _partition,
    _bad_links,
    _heal,
    _heal,
    _slow_down,
]


def _restart(host):
    """Start a host again unless it has ended for good. One that asks for trust gets a fresh invite."""
    error = host.exit and host.exit.error
    if not host.is_up and (not error or "--trust" in str(error)):
        # An outnumbered host's invite could only come from a liar, and taking it would be trusting that liar.
        if error and not host.world.observer.is_outnumbered:
            host.invite = host.world.fresh_invite()
        host.start()


def _recover(world):
    """End the troubles. Every honest host must then train on as a member, or end on an agreed halt."""
    world.network.heal()
    goal = world.observer.last_round + 3
    for host in world.hosts:
        host.crash_at(None)

    def has_recovered():
        for host in world.hosts:
            _restart(host)
        if world.observer.counts["halts"]:
            # One that was away during the halt has nobody left to learn of it from.
            return any(host.exit for host in world.honest)
        return all(host.round >= goal and host.peer_id in host.chain.voters for host in world.honest)

    world.run_until(has_recovered, f"every honest host to be a member after round {goal}", patience=2000)
