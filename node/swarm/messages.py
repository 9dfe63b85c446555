"""Signed messages. Holding a `Signed` means that its signature has been checked."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum, StrEnum
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError, Message

from dgrpo.node.swarm.identity import KEY_BYTES, Key, PeerId, peer_id_of, public_key_of, verifies
from dgrpo.node.swarm.unfolding import Census
from dgrpo.proto.v1 import swarm_pb2 as pb

DIGEST_BYTES = 32

Wire = TypeVar("Wire", bound=Message)


class Reason(StrEnum):
    UNSIGNED = "unsigned"
    ALTERED = "altered"
    OTHER_SWARM = "other_swarm"
    OTHER_ROUND = "other_round"
    OVERSIZED = "oversized"
    STRANGER = "stranger"
    MALFORMED = "malformed"
    # The rest also happen between honest members.
    LATE = "late"
    EARLY = "early"
    SURPLUS = "surplus"


class Refused(Exception):
    """The peer's fault: what it sent is not taken."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(detail or reason.value)
        self.reason = reason


class Kind(IntEnum):
    CONTRIBUTION = pb.KIND_CONTRIBUTION
    REPORT = pb.KIND_REPORT
    PROPOSAL = pb.KIND_PROPOSAL
    PREVOTE = pb.KIND_PREVOTE
    PRECOMMIT = pb.KIND_PRECOMMIT
    JOIN = pb.KIND_JOIN
    LEAVE = pb.KIND_LEAVE
    ADDRESSES = pb.KIND_ADDRESSES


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
        numbers = struct.pack(">QIII", *self.height, self.kind, self.view)
        return b"dgrpo/message/v1" + self.swarm + numbers + public_key_of(self.signer) + self.digest

    @cached_property
    def id(self) -> bytes:
        return digest_of(self.header)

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


def digest_of(data: bytes) -> bytes:
    return sha256(data).digest()


def sign(key: Key, swarm: bytes, height: Height, kind: Kind, body: bytes, view: int = 0) -> Signed:
    unsigned = Signed(swarm, height, kind, view, key.peer_id, digest_of(body), b"", body)
    return replace(unsigned, signature=key.sign(unsigned.header))


def verified(wire: pb.Signed, swarm: bytes, *, with_body: bool = True) -> Signed:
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


def peer_from_wire(public: bytes) -> PeerId:
    if len(public) != KEY_BYTES:
        raise Refused(Reason.MALFORMED, "a key has the wrong length")
    return peer_id_of(public)


def parsed(wire_type: type[Wire], data: bytes, charge: Callable[[int], None] = lambda _: None) -> Wire:
    """All that a peer sends is parsed here. `charge` is told how many fields had to be counted first."""
    census = Census(wire_type)
    try:
        if not census.fits(data):
            raise Refused(Reason.OVERSIZED, f"a {wire_type.__name__} has more parts than any swarm needs")
        return wire_type.FromString(data)
    except DecodeError:
        raise Refused(Reason.MALFORMED, f"not a {wire_type.__name__}") from None
    finally:
        charge(census.fields)
