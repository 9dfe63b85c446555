"""The founding record. Its hash is the swarm id."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from dgrpo.node.errors import InputError
from dgrpo.node.protocol.messages.blobs import Blob
from dgrpo.node.protocol.messages.wire import Refused, digest_of, parsed, peer_from_wire
from dgrpo.node.swarm.identity import PeerId, public_key_of
from dgrpo.node.swarm.manifest import Manifest, flatten, stored_manifest
from dgrpo.proto.v1 import swarm_pb2 as pb

VERSION = 1
# Of the specification in docs/arithmetic.md.
ARITHMETIC_VERSION = 1
MAX_THREADS = 256
# The names of two of its digests. The others are of the model and of outside code.
DATA_DIGEST = "data set"
# Only where `task.eval_data` names rows, and not in a record from an earlier release.
HELD_OUT_DIGEST = "held-out rows"
HUB_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class Origin:
    """Where a fork began."""

    swarm: bytes
    round: int
    weights: Blob


@dataclass(frozen=True)
class Trial:
    """The result of a short pass and update of the base model on the founder's machine."""

    digest: bytes
    # 0 in exact arithmetic, where they change nothing.
    threads: int


@dataclass(frozen=True)
class Genesis:
    manifest: Manifest
    founder: PeerId
    digests: Mapping[str, str]
    # The id is the hash of these bytes, so settings added later leave old swarms' ids alone.
    encoded: bytes
    origin: Origin | None = None
    trial: Trial | None = None
    # The hub's commits that the founder loaded, by the manifest's name for a model or data set.
    revisions: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def swarm(self) -> bytes:
        return digest_of(self.encoded)


def make_genesis(
    manifest: Manifest,
    founder: PeerId,
    digests: Mapping[str, str],
    origin: Origin | None = None,
    trial: Trial | None = None,
    revisions: Mapping[str, str] | None = None,
) -> Genesis:
    wire = pb.Genesis(
        version=VERSION,
        manifest_json=manifest.model_dump_json(),
        founder=public_key_of(founder),
        digests=digests,
        origin=pb.Origin(swarm=origin.swarm, round=origin.round, weights=origin.weights.to_wire())
        if origin
        else None,
        arithmetic_version=ARITHMETIC_VERSION if manifest.allows_exact else 0,
        trial=pb.Trial(digest=trial.digest, threads=trial.threads) if trial else None,
        revisions=revisions,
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
        manifest = stored_manifest(flatten(settings))
        if manifest.allows_exact and wire.arithmetic_version != ARITHMETIC_VERSION:
            raise InputError(
                f"its exact arithmetic has version {wire.arithmetic_version}, "
                f"and this dgrpo has {ARITHMETIC_VERSION}"
            )
        trial = (
            Trial(wire.trial.digest, min(wire.trial.threads, MAX_THREADS)) if wire.HasField("trial") else None
        )
        origin = None
        if wire.HasField("origin"):
            origin = Origin(wire.origin.swarm, wire.origin.round, Blob.from_wire(wire.origin.weights))
        # The hub's client makes a path of a revision.
        if not all(map(HUB_COMMIT.fullmatch, wire.revisions.values())):
            raise InputError("it pins a hub revision that is not a commit")
        founder = peer_from_wire(wire.founder)
        return Genesis(manifest, founder, dict(wire.digests), encoded, origin, trial, dict(wire.revisions))
    except (Refused, InputError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read the swarm's founding record; is dgrpo up to date? ({error})") from None
