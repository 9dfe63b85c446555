"""What this node answers when a peer calls."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from google.protobuf.message import Message

from dgrpo.node.protocol.chain.rules import CURRENT, mismatch
from dgrpo.node.protocol.events import Request
from dgrpo.node.protocol.membership.duplicate_key import KEY_IN_USE_SECONDS
from dgrpo.node.protocol.messages.amendment import Amendment
from dgrpo.node.protocol.messages.limits import MAX_COMMITS, MAX_PULLED, MAX_PUSHED, request_bytes
from dgrpo.node.protocol.messages.signed import Height
from dgrpo.node.protocol.messages.wire import Reason, Refused
from dgrpo.node.protocol.parts import Parts
from dgrpo.node.protocol.storage import LedgerReader
from dgrpo.node.swarm.identity import PeerId
from dgrpo.proto.v1 import swarm_pb2 as pb

# The latest callers that may join but have not yet. They are not crowded out by strangers.
MAX_GUESTS = 16

Part = TypeVar("Part", pb.Signed, pb.Commit)


def within(parts: Iterable[Part], byte_limit: int, count_limit: int) -> Iterator[Part]:
    """Yield the leading parts that fit the limits, and always the first."""
    size = 0
    for index, part in enumerate(islice(parts, count_limit)):
        size += part.ByteSize()
        if index and size > byte_limit:
            return
        yield part


class Responder:
    def __init__(self, parts: Parts, ledger: LedgerReader) -> None:
        self._context = parts.context
        self._inbox = parts.inbox
        self._peers = parts.peers
        self._sync_points = parts.sync_points
        self._files = parts.files
        self._ledger = ledger
        self._guests: deque[PeerId] = deque(maxlen=MAX_GUESTS)
        self._instances: dict[PeerId, tuple[bytes, float]] = {}

    def answer(self, caller: PeerId, request: Request) -> Message | Refused:
        try:
            match request:
                case pb.HelloRequest():
                    return self._hello(caller, request)
                case pb.PushRequest():
                    return self._push(caller, request)
                case pb.PullRequest():
                    return self._pull(caller, request)
                case pb.OfferRequest():
                    return self._offer(caller, request)
                case pb.FetchRequest():
                    return self._fetch(caller, request)
        except Refused as refusal:
            return refusal

    def knows(self, peer: PeerId) -> bool:
        return self._inbox.chain.roster.knows(peer) or peer in self._guests

    def _hello(self, caller: PeerId, request: pb.HelloRequest) -> pb.HelloReply:
        chain = self._inbox.chain
        if request.swarm != chain.genesis.swarm:
            raise Refused(Reason.OTHER_SWARM, "this node is in another swarm")
        self._admit(caller, request.credential)
        _require_same_rules(request.rules)
        settings = chain.amendments.settings
        amended = Amendment(number=0, settings=settings).encoded if settings else b""
        return pb.HelloReply(genesis=chain.genesis.encoded, rules=CURRENT.version, amended=amended)

    def _push(self, caller: PeerId, request: pb.PushRequest) -> pb.PushReply:
        if len(request.messages) > MAX_PUSHED:
            raise Refused(Reason.OVERSIZED, f"a push holds at most {MAX_PUSHED} messages")
        return pb.PushReply(refusals=[self._inbox.take(caller, wire) or "" for wire in request.messages])

    def _pull(self, caller: PeerId, request: pb.PullRequest) -> pb.PullReply:
        chain = self._inbox.chain
        self._admit_reader(caller, request)
        _require_same_rules(request.rules)
        theirs = Height(request.round, request.pass_number)
        if self._is_second_instance(caller, request.instance):
            return pb.PullReply(key_in_use=True, rules=CURRENT.version)
        self._peers.saw_height(caller, theirs)
        sync_point = self._sync_points.latest()
        reply = pb.PullReply(
            round=chain.height.round,
            pass_number=chain.height.pass_number,
            first_round=self._ledger.first_round(),
            offer_round=sync_point.round if sync_point else 0,
            rules=CURRENT.version,
        )
        limit = request_bytes(chain.genesis.manifest)
        if request.wants_commits and theirs < chain.height and theirs.round >= reply.first_round:
            reply.commits.extend(within(self._ledger.commits(theirs), limit, MAX_COMMITS))
        elif theirs == chain.height and caller in chain.members:
            have = set(request.have)
            lacking = (each.to_wire() for each in self._inbox.pool.messages.values() if each.id not in have)
            # Smallest first, so that large messages which the caller keeps refusing cannot shut out votes.
            reply.messages.extend(within(sorted(lacking, key=pb.Signed.ByteSize), limit, MAX_PULLED))
        return reply

    def _offer(self, caller: PeerId, request: pb.OfferRequest) -> pb.OfferReply:
        self._admit_reader(caller, request)
        points = self._sync_points
        return points.offer(points.with_digest(request.wanted) if request.wanted else points.latest())

    def _fetch(self, caller: PeerId, request: pb.FetchRequest) -> pb.FetchReply:
        roster = self._inbox.chain.roster
        self._admit(caller, request.credential)
        roster.require_not_banned(caller, self._inbox.chain.height.round)
        genesis = roster.genesis
        # In a heterogeneous swarm, a member's model is its own.
        if genesis.manifest.heterogeneous and not (
            genesis.origin and request.chunk in genesis.origin.weights.chunks
        ):
            return pb.FetchReply()
        return pb.FetchReply(data=self._files.piece(request.chunk, request.offset))

    def _admit(self, caller: PeerId, credential: pb.Credential) -> None:
        self._inbox.chain.roster.admit(caller, credential.SerializeToString())
        if not self.knows(caller):
            self._guests.append(caller)

    def _admit_reader(self, caller: PeerId, request: pb.PullRequest | pb.OfferRequest) -> None:
        """Let whoever could join read the ledger, since a node catches up before it joins."""
        self._admit(caller, request.credential)
        self._inbox.chain.roster.require_not_banned(caller, request.round)
        if request.round >= 2**63:
            raise Refused(Reason.MALFORMED, "no ledger has such a round")

    def _is_second_instance(self, caller: PeerId, instance: bytes) -> bool:
        recent = self._context.now - KEY_IN_USE_SECONDS
        self._instances = {peer: seen for peer, seen in self._instances.items() if seen[1] > recent}
        if self._instances.get(caller, (instance[:16],))[0] != instance[:16]:
            return True
        self._instances[caller] = (instance[:16], self._context.now)
        return False


def _require_same_rules(theirs: int) -> None:
    if cause := mismatch(theirs):
        raise Refused(Reason.OTHER_RULES, cause)
