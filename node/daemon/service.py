"""What this node answers when a peer calls."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from dgrpo.node.daemon.inbox import Inbox
from dgrpo.node.store.ledger import Ledger
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.limits import request_bytes
from dgrpo.node.swarm.messages import Height, Reason, Refused
from dgrpo.proto.v1 import swarm_pb2 as pb

MAX_PUSHED = 64
MAX_PULLED = 1024
MAX_COMMITS = 32

Part = TypeVar("Part", pb.Signed, pb.Commit)


def within(parts: Iterable[Part], byte_limit: int, count_limit: int) -> Iterator[Part]:
    """The leading parts that fit, and always the first."""
    size = 0
    for index, part in enumerate(islice(parts, count_limit)):
        size += part.ByteSize()
        if index and size > byte_limit:
            return
        yield part


class SwarmService:
    def __init__(self, inbox: Inbox, ledger: Ledger, saw_height: Callable[[PeerId, Height], None]) -> None:
        self._inbox = inbox
        self._ledger = ledger
        self._saw_height = saw_height

    def hello(self, caller: PeerId, request: pb.HelloRequest) -> pb.HelloReply:
        chain = self._inbox.chain
        if request.swarm != chain.genesis.swarm:
            raise Refused(Reason.OTHER_SWARM, "this node is in another swarm")
        chain.roster.admit(caller, request.credential.SerializeToString())
        return pb.HelloReply(genesis=chain.genesis.encoded)

    def push(self, caller: PeerId, request: pb.PushRequest) -> pb.PushReply:
        if len(request.messages) > MAX_PUSHED:
            raise Refused(Reason.OVERSIZED, f"a push holds at most {MAX_PUSHED} messages")
        return pb.PushReply(refusals=[self._inbox.take(caller, wire) or "" for wire in request.messages])

    def pull(self, caller: PeerId, request: pb.PullRequest) -> pb.PullReply:
        chain = self._inbox.chain
        # Whoever could join may read the ledger, since a node joins only once it has caught up.
        chain.roster.admit(caller, request.credential.SerializeToString())
        theirs = Height(request.round, request.pass_number)
        chain.roster.require_not_evicted(caller, theirs.round)
        self._saw_height(caller, theirs)
        reply = pb.PullReply(round=chain.height.round, pass_number=chain.height.pass_number)
        limit = request_bytes(chain.genesis.manifest)
        if theirs < chain.height:
            reply.commits.extend(within(self._ledger.commits(theirs), limit, MAX_COMMITS))
        elif theirs == chain.height and caller in chain.members:
            have = set(request.have)
            lacking = (each.to_wire() for each in self._inbox.pool.messages.values() if each.id not in have)
            # Smallest first, so that large messages which the caller keeps refusing cannot shut out votes.
            reply.messages.extend(within(sorted(lacking, key=pb.Signed.ByteSize), limit, MAX_PULLED))
        return reply

    def knows(self, peer: PeerId) -> bool:
        return self._inbox.chain.roster.knows(peer)

    def count_refusal(self, caller: PeerId, reason: Reason) -> None:
        self._inbox.count(caller, reason)
