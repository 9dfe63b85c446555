"""A chain as bytes. Reports sign their digest, so a node can start from one without the blocks before it."""

from typing import Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from dgrpo.node.protocol.chain.amendments import Agreed, Amendments
from dgrpo.node.protocol.chain.anchors import Anchors
from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.chain.refill import Refill
from dgrpo.node.protocol.consensus.blocks import Block
from dgrpo.node.protocol.consensus.quorum import tolerated_liars
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.protocol.membership.invites import Ticket
from dgrpo.node.protocol.membership.roster import Roster
from dgrpo.node.protocol.messages.signed import Height
from dgrpo.node.protocol.messages.wire import Reason, Refused, digest_of
from dgrpo.node.swarm.identity import PeerId


class _State(BaseModel):
    """Every member must write the same bytes, so all is sorted."""

    version: Literal[1]
    height: tuple[int, int]
    parent: str
    members: tuple[PeerId, ...]
    departed: dict[PeerId, int]
    missed: dict[PeerId, int]
    strikes: dict[PeerId, tuple[int, ...]]
    evicted: dict[PeerId, int]
    # Each ticket's inviter, key, uses and signature, and how many have joined with it.
    tickets: list[tuple[PeerId, PeerId, int, str, int]]
    founder_gone: bool
    # Each slot's owner as its place among the members; those that failed; the absent; the restarts.
    refill: tuple[list[int | None], list[PeerId], list[PeerId], int] | None
    anchors: tuple[bool, int, int]
    # These are left out at their defaults, so that the states of earlier ledgers keep their bytes.
    speeds: dict[PeerId, PositiveInt] = {}
    rules: int = 1
    newcomers: list[PeerId] = []
    unforgiven: dict[PeerId, int] = {}
    penalties: dict[PeerId, int] = {}
    # The step of a shared update that is under way. Its pieces follow from `parent`, and nobody starts there.
    step: int | None = None
    # The round of each one's block, and its body.
    amendments: list[tuple[int, str]] = []


def encode_state(chain: Chain) -> bytes:
    roster, refill = chain.roster, None
    if open_round := chain.refill:
        places: dict[PeerId | None, int] = {member: place for place, member in enumerate(roster.members)}
        owners = [places.get(owner) for owner in open_round.owners]
        refill = (owners, sorted(open_round.failed), sorted(open_round.absent), open_round.restarts)
    state = _State(
        version=1,
        height=chain.height,
        parent=chain.parent.hex(),
        members=roster.members,
        departed=dict(sorted(roster.departed.items())),
        missed=dict(sorted(roster.missed.items())),
        strikes=dict(sorted(roster.strikes.items())),
        evicted=dict(sorted(roster.evicted.items())),
        tickets=sorted(
            (each.inviter, each.key, each.uses, each.signature.hex(), used)
            for each, used in roster.ticket_uses.items()
        ),
        founder_gone=roster.founder_gone,
        refill=refill,
        anchors=(chain.anchors.due, chain.anchors.last_round, chain.anchors.tries),
        speeds=dict(sorted(chain.speeds.items())),
        rules=chain.rules_version,
        newcomers=sorted(roster.newcomers),
        unforgiven=dict(sorted(roster.unforgiven.items())),
        penalties=dict(sorted(roster.penalties.items())),
        step=chain.open_sharing.step if chain.open_sharing else None,
        amendments=[(each.round, each.body.decode()) for each in chain.amendments.agreed],
    )
    return state.model_dump_json(exclude_defaults=True).encode()


def decode_state(encoded: bytes, genesis: Genesis) -> Chain:
    try:
        state = _State.model_validate_json(encoded)
        tickets = {
            Ticket(inviter, key, uses, bytes.fromhex(signature)): used
            for inviter, key, uses, signature, used in state.tickets
        }
        amendments = Amendments(
            genesis.manifest, tuple(Agreed(at, body.encode()) for at, body in state.amendments)
        )
        roster = Roster(
            genesis,
            state.members,
            state.departed,
            state.missed,
            tickets,
            state.strikes,
            state.evicted,
            state.founder_gone,
            frozenset(state.newcomers),
            state.unforgiven,
            state.penalties,
            amendments.removed,
        )
        refill = None
        if state.refill:
            places, failed, absent, restarts = state.refill
            owners = tuple(None if place is None else state.members[place] for place in places)
            refill = Refill(owners, frozenset(failed), frozenset(absent), restarts)
        return Chain(
            Height(*state.height),
            bytes.fromhex(state.parent),
            roster,
            amendments,
            refill,
            Anchors(*state.anchors),
            state.speeds,
            rules_version=state.rules,
        )
    except (ValidationError, ValueError, IndexError):
        raise Refused(Reason.MALFORMED, "a chain's state is unreadable") from None


def state_digest(chain: Chain) -> bytes:
    return digest_of(encode_state(chain))


def is_state_vouched(chain: Chain, block: Block) -> bool:
    """Return whether more of a block's reports sign the state before it than there may be liars."""
    digest = state_digest(chain)
    backers = sum(report.state_digest == digest for report in chain.counted_reports(block).values())
    # The founding block has no reports, and every node knows the state before it.
    return chain.height.round == 0 or backers > tolerated_liars(len(chain.voters))
