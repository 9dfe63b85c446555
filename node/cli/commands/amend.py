"""The `set`, `stop` and `remove` commands, with which a founder changes its running swarm."""

import json
from typing import Annotated

from typer import Argument, Option

from dgrpo.node.cli.amending import agree_on, founders_chain
from dgrpo.node.cli.commands.status import read_status
from dgrpo.node.cli.options import DEFAULT_HOME, HomeFolder
from dgrpo.node.cli.stopping import wait_until_stopped
from dgrpo.node.config.manifest_file import parse_assignments
from dgrpo.node.daemon.status import CONNECTED, THIS_NODE
from dgrpo.node.errors import InputError
from dgrpo.node.paths import user_path
from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.consensus.quorum import quorum
from dgrpo.node.protocol.messages.amendment import Amendment
from dgrpo.node.store.home import Home
from dgrpo.node.swarm.amendable import AMENDABLE, amended
from dgrpo.node.swarm.identity import PeerId, short
from dgrpo.node.swarm.manifest import MAX_MEMBERS


def set_settings(
    assignments: Annotated[
        list[str], Argument(metavar="KEY=VALUE...", help=f"A key is one of {', '.join(AMENDABLE)}.")
    ],
    home_folder: HomeFolder = DEFAULT_HOME,
) -> None:
    """Change settings of a running swarm, as its founder.

    Every member changes in the same round, and keeps its optimiser.
    """
    if bad := [each for each in assignments if "=" not in each]:
        raise InputError(f"a setting is given as KEY=VALUE, with no spaces, and not as {bad[0]!r}")
    home, given = Home(user_path(home_folder)), parse_assignments(assignments)
    with founders_chain(home) as chain:
        manifest = amended(chain.genesis.manifest, chain.amendments.settings | given)
        old, new = chain.manifest.flat(), manifest.flat()
        if not (changes := {key: new[key] for key in given if new[key] != old[key]}):
            print("The swarm has those settings already.")
            return
        is_rescheduled = changes.keys() & {"grpo.schedule", "grpo.decay_rounds"}
        if (
            is_rescheduled
            and manifest.grpo.schedule != "constant"
            and manifest.decay_end <= chain.height.round
        ):
            raise InputError(
                f"that schedule ends at round {manifest.decay_end}, and the swarm is in round "
                f"{chain.height.round}; give a later last round with grpo.decay_rounds=N"
            )
        chain = agree_on(home, chain, Amendment(number=chain.amendments.next_number, settings=changes))
    first = chain.amendments.agreed[-1].round + 1
    for key, value in changes.items():
        print(f"From round {first}, {key} is {json.dumps(value)}. It was {json.dumps(old[key])}.")
    if manifest.grpo.schedule != "constant":
        from dgrpo.node.policy.training.schedule import learning_rate

        print(f"By the schedule, round {first} has a rate of {learning_rate(manifest, first):.3g}.")
    if (most := chain.amendments.most_members) < MAX_MEMBERS:
        print(f"With rounds of this size, the swarm has room for {most} members.")


def stop(
    home_folder: HomeFolder = DEFAULT_HOME,
    at: Annotated[
        int | None,
        Option(min=1, max=2**62, metavar="N", help="The last round. By default, the one under way."),
    ] = None,
) -> None:
    """End the run on all members, as the founder.

    All then hold one model. To stop only this node, use `pause`.
    """
    home = Home(user_path(home_folder))
    with founders_chain(home) as chain:
        if at is not None and at < chain.height.round:
            raise InputError(f"--at {at}: the swarm is in round {chain.height.round} already")
        chain = agree_on(home, chain, Amendment(number=chain.amendments.next_number, stop_round=at or 0))
    last = chain.amendments.stop_round
    if at is not None and not chain.is_stopped:
        print(f"The swarm will stop after round {last}. Until then, another `stop` can change that.")
        return
    wait_until_stopped(home)
    status = read_status(home.folder)
    print(f"The swarm stopped after round {last}.")
    if status.round == last:
        print(f"Weights digest: {status.weights_digest}")
    if away := status.unfinished:
        print(
            f"Away at the end: {', '.join(map(short, away))}. To hand over the last rounds, run this here, "
            f"and have each start its own node meanwhile: dgrpo-node start --home {home_folder}"
        )


def remove(
    peer: Annotated[str, Argument(metavar="PEER", help="Its name or id, as `peers` shows it.")],
    home_folder: HomeFolder = DEFAULT_HOME,
) -> None:
    """Put a member out for good, as the founder."""
    home = Home(user_path(home_folder))
    with founders_chain(home) as chain:
        roster, target = chain.roster, _peer_named(chain, peer.strip())
        if target in chain.voters and target != chain.genesis.founder:
            left = set(chain.voters) - {target}
            if (answering := len(left & _answering(home))) < quorum(len(left)):
                raise InputError(
                    f"without {short(target)}, {answering} of {len(left)} members would answer, and "
                    f"{quorum(len(left))} must; first remove or bring back those that are away"
                )
        chain = agree_on(home, chain, Amendment(number=chain.amendments.next_number, remove=target))
    print(f"{short(target)} is removed, and round {chain.roster.removed[target]} was its last.")
    if any(used < ticket.uses for ticket, used in roster.ticket_uses.items()):
        print("Invites that were partly used are now used up, since it may hold one. `invite` makes more.")
    if chain.manifest.admission == "open":
        print('This swarm has admission = "open", so its owner can still join with a new key.')


def _peer_named(chain: Chain, name: str) -> PeerId:
    """Return the member, or former member, with this name or id."""
    known = sorted({*chain.members, *chain.roster.departed})
    found = [peer for peer in known if name == peer or name.lower() == short(peer).lower()]
    if len(found) > 1:
        raise InputError(f"several members are called {name}; give one of the ids {', '.join(found)}")
    if not found:
        raise InputError(f"no member is called {name!r:.80}; they are {', '.join(map(short, chain.members))}")
    return found[0]


def _answering(home: Home) -> set[PeerId]:
    return {each.peer_id for each in read_status(home.folder).peers if each.link in (CONNECTED, THIS_NODE)}
