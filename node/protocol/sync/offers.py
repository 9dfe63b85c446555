"""A peer's offer of a sync point: a later place to start from, in place of the commits before it."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.chain.states import decode_state
from dgrpo.node.protocol.consensus.blocks import Block, Commit, decode_block
from dgrpo.node.protocol.consensus.quorum import vouch
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.protocol.messages.blobs import Blob, anchor_name, snapshot_name
from dgrpo.node.protocol.messages.wire import DIGEST_BYTES, Reason, Refused, digest_of
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.manifest import MAX_MEMBERS
from dgrpo.proto.v1 import swarm_pb2 as pb


@dataclass(frozen=True)
class Claim:
    """An offer as it arrives. Nothing in it is believed, or its state decoded, until it is trusted."""

    # The chain at the start of a round, encoded.
    state: bytes
    # The weights before that round's update. None in a heterogeneous swarm, where each has its own.
    blob: Blob | None
    # What a snapshot's weights and optimiser must hash to. None for an anchor, which its chunks name.
    digests: bytes | None
    # Whose signed reports have the same state and weights. The block that holds them may be made up.
    signers: frozenset[PeerId] = frozenset()

    @cached_property
    def digest(self) -> bytes:
        """What `--trust` takes. It covers the state and the weights."""
        weights = self.digests or (self.blob.id.encode() if self.blob else b"")
        return digest_of(b"dgrpo/trust/v1" + digest_of(self.state) + weights)


@dataclass(frozen=True)
class Offer:
    """A claim that is trusted, with its state decoded."""

    chain: Chain
    blob: Blob | None = None
    digests: bytes | None = None


def read_claim(reply: pb.OfferReply, genesis: Genesis) -> Claim:
    """Return what an offer claims, and who has signed for it. Raises Refused."""
    block = decode_block(reply.start.commit.block, genesis.swarm, MAX_MEMBERS)
    state = digest_of(reply.start.state)
    backers = {peer: report for peer, report in block.reported.items() if report.state_digest == state}
    if genesis.manifest.heterogeneous:
        return Claim(reply.start.state, None, None, frozenset(backers))
    blob = Blob.from_wire(reply.snapshot)
    if not reply.digests:
        # A report says that its signer would take an anchor, not that the swarm did.
        return Claim(reply.start.state, blob, None)
    if len(reply.digests) != 2 * DIGEST_BYTES:
        raise Refused(Reason.MALFORMED, "an offer's digests are incomplete")
    signers = (
        peer for peer, each in backers.items() if each.weights_digest + each.optimiser_digest == reply.digests
    )
    return Claim(reply.start.state, blob, reply.digests, frozenset(signers))


def offer_of(claim: Claim, genesis: Genesis) -> Offer:
    """Decode a claim that is trusted. Raises Refused."""
    chain = decode_state(claim.state, genesis)
    # Reports sign the states within a round too, from which a node would train on part of the batch.
    if chain.height.pass_number or chain.height.round == 0:
        raise Refused(Reason.MALFORMED, "an offer does not start a round")
    return Offer(chain, claim.blob, claim.digests)


def adopted_anchor(chain: Chain, commit: Commit) -> Blob | None:
    """Return the anchor that a commit adopts, if any."""
    source = chain.anchor_source and chain.result(commit.block).anchor
    return next((each.contribution.anchor for each in commit.contributions if each.signer == source), None)


def vouched_file(chain: Chain, commit: Commit, own_digests: bytes, served: Collection[str]) -> str | None:
    """Return this node's file of the weights before a commit, if a joiner may start from it."""
    if anchor := adopted_anchor(chain, commit):
        return anchor_name(anchor)
    if chain.refill or (name := snapshot_name(chain.height.round - 1)) not in served:
        return None
    is_vouched = vouched_digests(chain, commit.block) == own_digests
    return name if is_vouched or chain.manifest.heterogeneous else None


def vouched_digests(chain: Chain, block: Block) -> bytes | None:
    """Return the digests of the weights and optimiser before a block, if enough reports sign them."""
    reports, voters = chain.counted_reports(block).values(), len(chain.voters_after(block))
    signed = Counter(report.weights_digest + report.optimiser_digest for report in reports)
    return next((each for each in signed if vouch(signed[each], len(reports), voters)), None)


def vouches_for_false_snapshot(chain: Chain, block: Block, own_digests: bytes) -> bool:
    """Return whether a block would give joiners a snapshot other than this member's.

    That is known only where honest members hold the same bits.
    """
    manifest, vouched = chain.manifest, vouched_digests(chain, block) or b""
    return (
        manifest.checks_seeds
        and not manifest.slack
        and len(vouched) > DIGEST_BYTES
        and vouched != own_digests
    )
