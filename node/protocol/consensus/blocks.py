"""Blocks, and the messages that propose, vote on and commit them."""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property

from dgrpo.node.protocol.chain.rules import CURRENT, Rules, rules_of
from dgrpo.node.protocol.consensus.agreement import Message, Proposal, Step, Vote
from dgrpo.node.protocol.messages.bodies import Report
from dgrpo.node.protocol.messages.signed import Kind, Signed, verified
from dgrpo.node.protocol.messages.wire import DIGEST_BYTES, Reason, Refused, digest_of, parsed
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.manifest import MAX_MEMBERS
from dgrpo.proto.v1 import swarm_pb2 as pb

Fault = tuple[Signed, Signed]

VOTE_KINDS = {Step.PREVOTE: Kind.PREVOTE, Step.PRECOMMIT: Kind.PRECOMMIT}
_VOTE_STEPS = {kind: step for step, kind in VOTE_KINDS.items()}


@dataclass(frozen=True)
class Block:
    """What the members agree on in one pass: reports, proofs of fault, results, and any changes."""

    parent: bytes
    reports: tuple[Signed, ...]
    faults: tuple[Fault, ...]
    joins: tuple[Signed, ...]
    leaves: tuple[Signed, ...]
    # Protobuf has no canonical form, so the bytes that were voted on travel with the block.
    encoded: bytes
    rules: Rules = CURRENT
    results: tuple[Signed, ...] = ()
    amendment: Signed | None = None

    @cached_property
    def digest(self) -> bytes:
        return digest_of(self.encoded)

    @cached_property
    def reported(self) -> dict[PeerId, Report]:
        return {report.signer: report.report for report in self.reports}

    def at_fault(self, kind: Kind) -> set[PeerId]:
        return {first.signer for first, _ in self.faults if first.kind == kind}


@dataclass(frozen=True)
class Commit:
    """A block, the precommits that prove it was agreed, and the contributions it has an outcome for."""

    block: Block
    precommits: tuple[Signed, ...]
    contributions: tuple[Signed, ...]

    def to_wire(self) -> pb.Commit:
        return pb.Commit(
            block=self.block.encoded,
            precommits=_all_to_wire(self.precommits),
            contributions=_all_to_wire(self.contributions),
        )


def make_block(
    parent: bytes,
    reports: Sequence[Signed] = (),
    faults: Sequence[Fault] = (),
    joins: Sequence[Signed] = (),
    leaves: Sequence[Signed] = (),
    rules: Rules = CURRENT,
    results: Sequence[Signed] = (),
    amendment: Signed | None = None,
) -> Block:
    wire = pb.Block(
        parent=parent,
        reports=_all_to_wire(reports),
        faults=[
            pb.Fault(first=first.to_wire(with_body=False), second=second.to_wire(with_body=False))
            for first, second in faults
        ],
        joins=_all_to_wire(joins),
        leaves=_all_to_wire(leaves),
        rules=rules.version,
        results=_all_to_wire(results),
        amendment=amendment.to_wire() if amendment else None,
    )
    parts = tuple(reports), tuple(faults), tuple(joins), tuple(leaves)
    return Block(parent, *parts, wire.SerializeToString(), rules, tuple(results), amendment)


def decode_block(encoded: bytes, swarm: bytes, members: int) -> Block:
    """Decode a block, and check every signature in it. Raises Refused."""
    wire = parsed(pb.Block, encoded)
    _at_most(3 * members, wire.faults)
    faults = tuple(
        (verified(fault.first, swarm, with_body=False), verified(fault.second, swarm, with_body=False))
        for fault in wire.faults
    )
    return Block(
        wire.parent,
        _all_verified(wire.reports, swarm, members),
        faults,
        _all_verified(wire.joins, swarm, MAX_MEMBERS),
        _all_verified(wire.leaves, swarm, members),
        encoded,
        rules_of(wire.rules),
        _all_verified(wire.results, swarm, members),
        verified(wire.amendment, swarm) if wire.HasField("amendment") else None,
    )


def decode_commit(wire: pb.Commit, swarm: bytes, members: int) -> Commit:
    return Commit(
        decode_block(wire.block, swarm, members),
        _all_verified(wire.precommits, swarm, members),
        _all_verified(wire.contributions, swarm, members),
    )


def encode_proposal(block: Block, valid_view: int) -> bytes:
    return pb.Proposal(block=block.encoded, valid_view=valid_view).SerializeToString()


def encode_vote(block_digest: bytes | None) -> bytes:
    return pb.Vote(block_digest=block_digest).SerializeToString()


def proposed_block(proposal: Signed, members: int) -> Block:
    return decode_block(proposal.proposal.block, proposal.swarm, members)


def agreement_message(message: Signed) -> Message:
    """Return a signed proposal or vote as `Agreement` takes it."""
    if message.kind == Kind.PROPOSAL:
        proposal = message.proposal
        return Proposal(message.signer, message.view, digest_of(proposal.block), proposal.valid_view)
    value = parsed(pb.Vote, message.body).block_digest or None
    # One spelling for each vote, or a liar could fill the pool with copies of one.
    if message.body != encode_vote(value) or (value and len(value) != DIGEST_BYTES):
        raise Refused(Reason.MALFORMED, "a vote names no block")
    return Vote(message.signer, message.view, _VOTE_STEPS[message.kind], value)


def _at_most(most: int, parts: Sized) -> None:
    """Refuse too many parts before any signature is checked, or a liar could keep a node busy."""
    if len(parts) > most:
        raise Refused(Reason.OVERSIZED, "a block or commit has more parts than its roster can sign")


def _all_to_wire(messages: Iterable[Signed]) -> list[pb.Signed]:
    return [message.to_wire() for message in messages]


def _all_verified(wires: Sequence[pb.Signed], swarm: bytes, most: int) -> tuple[Signed, ...]:
    _at_most(most, wires)
    return tuple(verified(wire, swarm) for wire in wires)
