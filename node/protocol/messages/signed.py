"""Signed messages. Holding a `Signed` means that its signature has been checked."""

import struct
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from dgrpo.node.protocol.messages.bodies import (
    Contribution,
    Join,
    Report,
    decode_contribution,
    decode_join,
    decode_report,
)
from dgrpo.node.protocol.messages.results import PieceResult, decode_results
from dgrpo.node.protocol.messages.wire import DIGEST_BYTES, Reason, Refused, digest_of, parsed, peer_from_wire
from dgrpo.node.swarm.identity import Key, PeerId, public_key_of, verifies
from dgrpo.proto.v1 import swarm_pb2 as pb


class Kind(IntEnum):
    CONTRIBUTION = pb.KIND_CONTRIBUTION
    REPORT = pb.KIND_REPORT
    PROPOSAL = pb.KIND_PROPOSAL
    PREVOTE = pb.KIND_PREVOTE
    PRECOMMIT = pb.KIND_PRECOMMIT
    JOIN = pb.KIND_JOIN
    LEAVE = pb.KIND_LEAVE
    ADDRESSES = pb.KIND_ADDRESSES
    RESULTS = pb.KIND_RESULTS
    AMENDMENT = pb.KIND_AMENDMENT


AGREEMENT_KINDS = (Kind.PROPOSAL, Kind.PREVOTE, Kind.PRECOMMIT)


class Height(NamedTuple):
    """One block is agreed at each height. Round 0 only gathers the first members."""

    round: int
    pass_number: int = 0


@dataclass(frozen=True)
class Signed:
    swarm: bytes
    height: Height
    kind: Kind
    view: int
    signer: PeerId
    digest: bytes
    signature: bytes
    body: bytes

    @cached_property
    def header(self) -> bytes:
        """The bytes that the signature covers."""
        numbers = struct.pack(">QIII", *self.height, self.kind, self.view)
        return b"dgrpo/message/v1" + self.swarm + numbers + public_key_of(self.signer) + self.digest

    @cached_property
    def id(self) -> bytes:
        return digest_of(self.header)

    # A body is decoded when it is first needed, and only once. All but a contribution may raise Refused.

    @cached_property
    def contribution(self) -> Contribution:
        return decode_contribution(self.body)

    @cached_property
    def results(self) -> tuple[PieceResult, ...]:
        return decode_results(self.body)

    @cached_property
    def report(self) -> Report:
        return decode_report(self.body)

    @cached_property
    def proposal(self) -> pb.Proposal:
        return parsed(pb.Proposal, self.body)

    @cached_property
    def join_request(self) -> Join:
        return decode_join(self.body)

    def to_wire(self, *, with_body: bool = True) -> pb.Signed:
        return pb.Signed(
            swarm=self.swarm,
            round=self.height.round,
            pass_number=self.height.pass_number,
            kind=pb.Kind.Name(self.kind),
            view=self.view,
            signer=public_key_of(self.signer),
            digest=self.digest,
            signature=self.signature,
            body=self.body if with_body else b"",
        )


def sign(key: Key, swarm: bytes, height: Height, kind: Kind, body: bytes, view: int = 0) -> Signed:
    unsigned = Signed(swarm, height, kind, view, key.peer_id, digest_of(body), b"", body)
    return replace(unsigned, signature=key.sign(unsigned.header))


def verified(wire: pb.Signed, swarm: bytes, *, with_body: bool = True) -> Signed:
    """Return a message whose swarm, signature and digest are good. Raises Refused."""
    if not wire.signature:
        raise Refused(Reason.UNSIGNED)
    if wire.swarm != swarm:
        raise Refused(Reason.OTHER_SWARM)
    if int(wire.kind) not in list(Kind) or len(wire.digest) != DIGEST_BYTES:
        raise Refused(Reason.MALFORMED, "a header is incomplete")
    if wire.view and Kind(wire.kind) not in AGREEMENT_KINDS:
        raise Refused(Reason.MALFORMED, "only proposals and votes have a view")
    message = Signed(
        swarm,
        Height(wire.round, wire.pass_number),
        Kind(wire.kind),
        wire.view,
        peer_from_wire(wire.signer),
        wire.digest,
        wire.signature,
        wire.body if with_body else b"",
    )
    if not verifies(message.signer, message.signature, message.header):
        raise Refused(Reason.ALTERED, "a signature does not match its header")
    if with_body and digest_of(message.body) != message.digest:
        raise Refused(Reason.ALTERED, "a body does not match its digest")
    return message
