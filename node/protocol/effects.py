"""What a member asks its driver to do.

The driver carries out a step's effects in order, each to its end, before it takes the next step. So a
message is on disk before it is sent. If an effect fails, the driver must take no further step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from google.protobuf.message import Message

from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.consensus.blocks import Commit
from dgrpo.node.protocol.jobs import Job
from dgrpo.node.protocol.messages.signed import Signed
from dgrpo.node.protocol.messages.wire import Refused
from dgrpo.node.protocol.sync.offers import Offer
from dgrpo.node.protocol.sync.trust import Trust
from dgrpo.node.swarm.identity import PeerId

Level = Literal["info", "warning"]


@dataclass(frozen=True)
class Store:
    """Write messages of the open height to the ledger, so that they survive a crash."""

    messages: Sequence[Signed]


@dataclass(frozen=True)
class Append:
    """Add a commit to the ledger, and forget the stored messages of its height."""

    chain: Chain
    commit: Commit
    following: Chain
    # The file of weights that the commit vouches for, which makes its round a sync point.
    file: str | None


@dataclass(frozen=True)
class SkipTo:
    """Start the ledger again from an offer, whose weights are in this file."""

    offer: Offer
    file: str


@dataclass(frozen=True)
class StoreTrust:
    """Write whose word this node takes to the ledger."""

    trust: Trust


@dataclass(frozen=True)
class BarRestart:
    """Keep the node from starting again, since it might then take a sum that it has found to be false."""

    reason: str


@dataclass(frozen=True)
class Prune:
    """Delete the commits and files that the retention settings do not keep after this round."""

    round: int
    # The rounds from which members who are away would have to replay.
    needed: Sequence[int] = ()
    # A download that is under way, or has yet to be loaded.
    download: str | None = None


@dataclass(frozen=True)
class Connect:
    """Keep links to these peers, and close all others."""

    peers: frozenset[PeerId]


@dataclass(frozen=True)
class Send:
    """Push a message to these peers. It may be lost, since they also pull what they lack."""

    message: Signed
    peers: Sequence[PeerId]


@dataclass(frozen=True)
class Answer:
    """Reply to the call that this step was given, or refuse it."""

    reply: Message | Refused


@dataclass(frozen=True)
class Start:
    """Begin a job, and report its result in a `Done` event with this number."""

    number: int
    job: Job[Any]


@dataclass(frozen=True)
class Cancel:
    """Give up a job if that is still possible. Its result is ignored."""

    number: int


@dataclass(frozen=True)
class Log:
    level: Level
    message: str
    # For a log in JSON.
    fields: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Exit:
    """End the node, with this error if there is one."""

    error: Exception | None = None


Effect = (
    Store
    | Append
    | SkipTo
    | StoreTrust
    | BarRestart
    | Prune
    | Connect
    | Send
    | Answer
    | Start
    | Cancel
    | Log
    | Exit
)
