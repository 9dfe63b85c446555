"""Gets each sum of a step that this member lacks: from a peer, or by computing it where that is quicker."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.chain.pieces import Piece, Thresholds
from dgrpo.node.protocol.consensus.blocks import Block
from dgrpo.node.protocol.consensus.pool import Pool
from dgrpo.node.protocol.context import Jobs
from dgrpo.node.protocol.jobs import Checked, FetchSum, Recompute
from dgrpo.node.protocol.messages.blobs import Blob
from dgrpo.node.protocol.messages.limits import download_seconds
from dgrpo.node.protocol.messages.signed import Kind
from dgrpo.node.protocol.parts import Parts
from dgrpo.node.swarm.identity import PeerId


@dataclass
class _Fetch:
    began: float
    # Asked first, since they are sure to have had it. After them, every peer is asked.
    signers: Sequence[PeerId]
    is_over: bool = False


class Sums:
    def __init__(self, parts: Parts, chain: Chain) -> None:
        self._parts = parts
        self._context = parts.context
        self._chain = chain
        self._jobs = Jobs(parts.context)
        self._fetches: dict[Blob, _Fetch] = {}
        self._results_seen = 0
        self._computing: Piece | None = None
        self._computed: set[range] = set()

    def prefetch(self, pool: Pool) -> None:
        """Fetch the sums that look as if they will settle, while the members are still agreeing."""
        sharing, arrived = self._chain.sharing, pool.firsts(Kind.RESULTS)
        if sharing and len(arrived) > self._results_seen:
            self._results_seen = len(arrived)
            needed = Thresholds.among(self._chain.manifest, len(self._chain.voters)).unopposed
            signed = {signer: message.results for signer, message in arrived.items()}
            for piece, results in sharing.results_by_piece(signed):
                for result, count in Counter(results.values()).most_common(1):
                    if result.sum and count >= needed and self._context.me not in (*piece.asked, *results):
                        self._begin(result.sum, [peer for peer, each in results.items() if each == result])
        self._advance()

    def gather(self, block: Block, *, is_trusted: bool) -> Checked | None:
        """Return whether a piece of the step that a block ends is false, or None until each sum is here.

        Unless the block `is_trusted`, every piece is computed.
        """
        pieces = [each for each in self._chain.settlement(block).step if each.units not in self._computed]
        taken = [each for each in pieces if is_trusted and self._has_witnesses(each)]
        for each in taken:
            self._begin(_sum_of(each), each.signers)
        self._advance()
        lacking = [
            each for each in pieces if each not in taken or _sum_of(each) not in self._parts.files.sums
        ]
        due = (each for each in reversed(lacking) if each not in taken or self._is_quicker_to_compute(each))
        if not (piece := self._computing or next(due, None)):
            if not lacking:
                self.cancel()
                return Checked()
            round_number = self._chain.height.round
            self._context.waiting((self._chain.height, "sums"), f"fetching the sums of round {round_number}")
            return None
        self._computing = piece
        self._context.doing(f"computing {piece.name} of round {self._chain.height.round}")
        if (checked := self._jobs.result(Recompute(piece), piece.units)) is None or checked.error:
            return checked
        self._computing = None
        self._computed.add(piece.units)
        if (fetch := self._fetches.get(blob := _sum_of(piece))) and not fetch.is_over:
            fetch.is_over = True
            self._parts.pace.fetched(blob.size, self._context.now - fetch.began, is_whole=False)
            for attempt in (0, 1):
                self._jobs.cancel_one(FetchSum, blob, attempt)
        return self.gather(block, is_trusted=is_trusted)

    def cancel(self) -> None:
        self._jobs.cancel()

    def _has_witnesses(self, piece: Piece) -> bool:
        """Return whether it rests on more than one member's word, or the operator chose that it need not."""
        is_own = self._context.me in piece.signers
        return is_own or len(piece.signers) > 1 or self._chain.manifest.replicas == 1

    def _begin(self, blob: Blob, signers: Collection[PeerId]) -> None:
        if blob not in self._fetches and blob not in self._parts.files.sums:
            others = [each for each in signers if each != self._context.me]
            is_too_large = blob.size > self._context.setup.sum_bytes(self._chain.manifest)
            self._fetches[blob] = _Fetch(self._context.now, others, is_over=is_too_large)

    def _advance(self) -> None:
        peers = self._parts.peers
        # A node that has just started has no link yet.
        if not self._fetches or not (peers.has_quorum or peers.heard_from_all()):
            return
        for blob, fetch in self._fetches.items():
            if fetch.is_over:
                continue
            is_here = self._jobs.result(FetchSum(blob, fetch.signers), blob, 0)
            if is_here is False:
                is_here = self._jobs.result(FetchSum(blob, peers.reachable()), blob, 1)
            fetch.is_over = is_here is not None
            if is_here:
                self._parts.pace.fetched(blob.size, self._context.now - fetch.began)

    def _is_quicker_to_compute(self, piece: Piece) -> bool:
        """Return whether its sum cannot be had, would take longer than the piece, or is that long overdue."""
        blob, pace = _sum_of(piece), self._parts.pace
        if (fetch := self._fetches.get(blob)) is None or fetch.is_over:
            return True
        slots = len(piece.slots(self._chain.manifest))
        cost = pace.seconds_to_compute(slots) or download_seconds(blob.size, 0)
        expected = fetch.began + pace.seconds_to_fetch(blob.size)
        return expected - self._context.now > cost or self._context.has_reached(expected + cost)


def _sum_of(piece: Piece) -> Blob:
    assert piece.settled and piece.settled.sum, "a step ends only when each of its pieces has a sum"
    return piece.settled.sum
