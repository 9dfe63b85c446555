"""Work that takes time, which a member starts with an effect and hears back from in an event.

A job's type parameter is its result, which is never None. Jobs that use the model run one at a time, in the
order in which they were started.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from dgrpo.node.protocol.chain.anchors import Distance
from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.chain.pieces import Piece
from dgrpo.node.protocol.consensus.blocks import Block, Commit
from dgrpo.node.protocol.messages.blobs import Blob
from dgrpo.node.protocol.messages.results import PieceResult
from dgrpo.node.protocol.messages.signed import Signed
from dgrpo.node.protocol.messages.wire import Reason
from dgrpo.node.protocol.sync.offers import Offer
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.records import Completion, Verdict
from dgrpo.proto.v1 import swarm_pb2 as pb

Result = TypeVar("Result")


class Job(Generic[Result]):
    """The base of all jobs."""


@dataclass(frozen=True)
class ModelState:
    """All that the protocol knows of this member's model."""

    # The last round that was applied.
    round: int
    weights_digest: bytes
    # Empty unless a snapshot was taken after that round.
    optimiser_digest: bytes = b""
    calls_halt: bool = False

    @property
    def digests(self) -> bytes:
        return self.weights_digest + self.optimiser_digest


@dataclass(frozen=True)
class Sampled:
    completions: Sequence[Completion]
    # How long the completions took.
    seconds: float
    drift_probe: Sequence[float] = ()
    anchor: Blob | None = None


@dataclass(frozen=True)
class Computed:
    results: Sequence[PieceResult]
    seconds: float


@dataclass(frozen=True)
class Checked:
    # What is wrong. Empty if nothing is.
    error: str = ""


@dataclass(frozen=True)
class CallFailed:
    cause: str
    # Whether the peer answered, and said that it will not serve this node.
    denied: bool = False
    # Why its reply was refused, if it was.
    reason: Reason | None = None


# With the model.


@dataclass(frozen=True)
class Sample(Job[Sampled]):
    """Sample this member's share, with a drift probe and an anchor where the chain calls for them."""

    chain: Chain


@dataclass(frozen=True)
class TimeSampling(Job[float]):
    """Sample this many slots for nobody, and give the seconds that it took."""

    slots: int
    chain: Chain


@dataclass(frozen=True)
class Check(Job[Verdict]):
    """Reach this member's own verdict on a contribution."""

    chain: Chain
    contribution: Signed


@dataclass(frozen=True)
class ComputePieces(Job[Computed]):
    """Check, score and compute this member's pieces of the pass, and serve their sums."""

    chain: Chain


@dataclass(frozen=True)
class Recompute(Job[Checked]):
    """Compute a settled piece of the open step, and find whether its result is false."""

    piece: Piece


@dataclass(frozen=True)
class KeepForSpotCheck(Job[bool]):
    """Keep all that it takes to compute a settled piece of the open step after the weights have changed."""

    piece: Piece


@dataclass(frozen=True)
class SpotCheck(Job[Checked]):
    """Compute the piece that was kept, if any, and find whether its result is false."""


@dataclass(frozen=True)
class MeasureDrift(Job[Mapping[PeerId, float]]):
    """Find how far each contribution's drift probe is from this member's own."""

    chain: Chain
    contributions: Sequence[Signed]


@dataclass(frozen=True)
class MeasureAnchor(Job[Distance]):
    """Serve an anchor that has been downloaded, and find how far it is from this member's weights."""

    blob: Blob


@dataclass(frozen=True)
class Validate(Job[Checked]):
    """Find anything that a block accepts and that this member can see is false."""

    chain: Chain
    block: Block
    contributions: Sequence[Signed]
    # Whether its rewards stand as they are recorded, whatever they would be today.
    takes_rewards: bool = False


@dataclass(frozen=True)
class Apply(Job[ModelState]):
    """Train on a commit that is in the ledger, and take a snapshot or checkpoint if one is due."""

    chain: Chain
    commit: Commit


@dataclass(frozen=True)
class CheckDownload(Job[Checked]):
    """Find whether a download holds the weights of an offer, and delete it if not."""

    offer: Offer
    download: str


@dataclass(frozen=True)
class SetAside(Job[bool]):
    """Copy the weights and the ledger to where they outlast a skip."""


@dataclass(frozen=True)
class Load(Job[ModelState]):
    """Take the weights of an offer from a download, and serve them as `file`."""

    offer: Offer
    download: str | None
    file: str


@dataclass(frozen=True)
class RollBack(Job[bool]):
    """Go back to the snapshot of this round. The result is whether this node has it."""

    round: int


# With the network.


@dataclass(frozen=True)
class Pull(Job[pb.PullReply | CallFailed]):
    peer: PeerId
    request: pb.PullRequest


@dataclass(frozen=True)
class AskForOffer(Job[pb.OfferReply | CallFailed]):
    peer: PeerId
    request: pb.OfferRequest


@dataclass(frozen=True)
class Download(Job[bool]):
    """Fetch a file from these peers, unless it is here. The result is whether it is now whole."""

    blob: Blob
    file: str
    peers: Sequence[PeerId]
    # What the log calls the file. Without this, the download is not logged.
    label: str = ""


@dataclass(frozen=True)
class FetchSum(Job[bool]):
    """Fetch a sum from these peers, and serve it. The result is whether it is here."""

    blob: Blob
    peers: Sequence[PeerId]


# Others.


@dataclass(frozen=True)
class Compute(Job[Result]):
    """Call a pure function that is too slow for the event loop."""

    function: Callable[[], Result]


@dataclass(frozen=True)
class Open(Job[bool]):
    """Publish this node's address, tell the operator that it runs, and measure its first weights."""


@dataclass(frozen=True)
class Close(Job[bool]):
    """Write a checkpoint, and measure the last weights."""
