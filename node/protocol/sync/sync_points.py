"""The sync points that this node offers, and the rounds that it keeps for members who are away."""

from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.chain.states import decode_state
from dgrpo.node.protocol.consensus.blocks import decode_block
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.protocol.messages.blobs import ANCHOR
from dgrpo.node.protocol.storage import BlobReader, LedgerReader, SyncPoint
from dgrpo.node.protocol.sync.offers import Claim, vouched_digests
from dgrpo.proto.v1 import swarm_pb2 as pb


class SyncPoints:
    def __init__(self, genesis: Genesis, ledger: LedgerReader, files: BlobReader) -> None:
        self._genesis = genesis
        self._ledger = ledger
        self._files = files
        self._claims: dict[SyncPoint, Claim] = {}

    def latest(self) -> SyncPoint | None:
        return next(
            (each for each in self._ledger.sync_points(most=2) if each.file in self._files.blobs), None
        )

    def with_digest(self, digest: bytes) -> SyncPoint | None:
        served = (each for each in self._ledger.sync_points() if each.file in self._files.blobs)
        return next((each for each in served if (claim := self.claim(each)) and claim.digest == digest), None)

    def claim(self, point: SyncPoint) -> Claim | None:
        """Return what this node says of a sync point, or None if it has yet to fetch its commit."""
        self._claims = {each: claim for each, claim in self._claims.items() if each.file in self._files.blobs}
        if point not in self._claims:
            if not (proven := self._ledger.proven_commit(point.round)).HasField("commit"):
                return None
            if self._genesis.manifest.heterogeneous:
                blob, digests = None, None
            else:
                chain = decode_state(proven.state, self._genesis)
                block = decode_block(proven.commit.block, self._genesis.swarm, len(chain.members))
                blob = self._files.blobs[point.file]
                digests = None if point.file.startswith(ANCHOR) else vouched_digests(chain, block)
            self._claims[point] = Claim(proven.state, blob, digests)
        return self._claims[point]

    def offer(self, point: SyncPoint | None) -> pb.OfferReply:
        if point is None or (claim := self.claim(point)) is None:
            return pb.OfferReply()
        block = self._ledger.proven_commit(point.round).commit.block
        return pb.OfferReply(
            start=pb.ProvenCommit(state=claim.state, commit=pb.Commit(block=block)),
            snapshot=claim.blob.to_wire() if claim.blob else None,
            digests=claim.digests,
        )


def rounds_needed_by_absentees(chain: Chain) -> list[int]:
    """Return the round from which each member that is away would have to replay."""
    roster, most_missed = chain.roster, chain.manifest.max_missed
    gone = roster.welcome.difference(roster.members)
    # One that was dropped had stopped some rounds before.
    return [
        *(roster.departed[peer] - most_missed for peer in gone),
        *(chain.height.round - missed - 1 for missed in roster.missed.values()),
    ]
