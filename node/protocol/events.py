"""What can happen to a member. Each event goes to `Member.step`, with the time."""

from dataclasses import dataclass

from dgrpo.node.protocol.messages.amendment import Amendment
from dgrpo.node.protocol.messages.wire import Reason
from dgrpo.node.swarm.identity import PeerId
from dgrpo.proto.v1 import swarm_pb2 as pb

Request = pb.HelloRequest | pb.PushRequest | pb.PullRequest | pb.OfferRequest | pb.FetchRequest


@dataclass(frozen=True)
class Tick:
    """Time has passed. One is due whenever `Member.wake_at` is reached."""


@dataclass(frozen=True)
class Called:
    """A peer has made a request. The step's effects include one `Answer`."""

    caller: PeerId
    request: Request


@dataclass(frozen=True)
class Done:
    """The job that was started under this number has its result."""

    number: int
    result: object


@dataclass(frozen=True)
class Refusal:
    """A peer's call or chunk was refused outside the state machine, and is to be counted."""

    peer: PeerId
    reason: Reason


@dataclass(frozen=True)
class AddressBook:
    """These are the peers whose addresses are known."""

    peers: frozenset[PeerId]


@dataclass(frozen=True)
class Stop:
    """The operator asks the node to leave."""

    for_good: bool = False


@dataclass(frozen=True)
class Amend:
    """The founder asks for an amendment. It lapses unless this is repeated every `ASK_EVERY` seconds."""

    amendment: Amendment


Event = Amend | Tick | Called | Done | Refusal | AddressBook | Stop
