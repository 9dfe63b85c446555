"""The founding record. Its hash is the swarm id."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from dgrpo.node.errors import InputError
from dgrpo.node.swarm.blobs import Blob
from dgrpo.node.swarm.identity import PeerId, public_key_of
from dgrpo.node.swarm.manifest import Manifest, flatten
from dgrpo.node.swarm.messages import Refused, digest_of, parsed, peer_from_wire
from dgrpo.proto.v1 import swarm_pb2 as pb

VERSION = 1
# The name of one of its digests. The others are the model's.
DATA_DIGEST = "data set"


@dataclass(frozen=True)
class Origin:
    """Where a fork began."""

    swarm: bytes
    round: int
    weights: Blob


@dataclass(frozen=True)
class Genesis:
    manifest: Manifest
    founder: PeerId
    digests: Mapping[str, str]
    # The id is the hash of these bytes, so settings added later leave old swarms' ids alone.
    encoded: bytes
    origin: Origin | None = None

    @cached_property
    def swarm(self) -> bytes:
        return digest_of(self.encoded)


def make_genesis(
    manifest: Manifest, founder: PeerId, digests: Mapping[str, str], origin: Origin | None = None
) -> Genesis:
    wire = pb.Genesis(
        version=VERSION,
        manifest_json=manifest.model_dump_json(),
        founder=public_key_of(founder),
        digests=digests,
        origin=pb.Origin(swarm=origin.swarm, round=origin.round, weights=origin.weights.to_wire())
        if origin
        else None,
    )
    return decode_genesis(wire.SerializeToString(deterministic=True))


def decode_genesis(encoded: bytes) -> Genesis:
    try:
        wire = parsed(pb.Genesis, encoded)
        if wire.version != VERSION:
            raise InputError(f"it has version {wire.version}, and this dgrpo reads {VERSION}")
        settings = json.loads(wire.manifest_json)
        if not isinstance(settings, dict):
            raise InputError("its manifest is not a table")
        manifest = Manifest().changed(flatten(settings))
        origin = None
        if wire.HasField("origin"):
            origin = Origin(wire.origin.swarm, wire.origin.round, Blob.from_wire(wire.origin.weights))
        return Genesis(manifest, peer_from_wire(wire.founder), dict(wire.digests), encoded, origin)
    except (Refused, InputError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read the swarm's founding record; is dgrpo up to date? ({error})") from None
