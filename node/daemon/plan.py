"""What `start` was asked to do, and whether that fits the swarm it finds."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dgrpo.node.config.local import Local
from dgrpo.node.errors import InputError
from dgrpo.node.protocol.membership.invites import Invite
from dgrpo.node.round.drills import NO_DRILLS
from dgrpo.node.store.home import Home
from dgrpo.node.store.local import Reach, Retention
from dgrpo.node.swarm.amendable import AMENDABLE
from dgrpo.node.swarm.manifest import Manifest

# Every interface, on one free port that the home then keeps.
DEFAULT_LISTEN = ("/ip4/0.0.0.0/tcp/0", "/ip6/::/tcp/0")
OWN_WHEN_HETEROGENEOUS = ("model.name", "defenses")


@dataclass(frozen=True)
class Plan:
    home: Home
    local: Local
    listen: tuple[str, ...]
    # A fresh home needs one of these two. The manifest is as published, without paths.
    founding: Manifest | None = None
    invite: Invite | None = None
    # Settings that the user gave, which an existing swarm must have too.
    expected: Mapping[str, Any] = field(default_factory=dict)
    # Of a sync point that the operator trusts, from `--trust`.
    trusted_digest: bytes = b""
    attack: str | None = None
    rounds: int | None = None
    evaluate: bool = True
    evaluate_every: int | None = None
    tensorboard: bool = True
    wandb: bool = False
    reach: Reach = field(default_factory=Reach)
    retention: Retention = field(default_factory=Retention)

    def require_fit(self, manifest: Manifest) -> None:
        """Raise unless the swarm has every setting that the user gave."""
        actual, own = manifest.flat(), OWN_WHEN_HETEROGENEOUS if manifest.heterogeneous else ()
        if contradicted := {
            key: f"{key} = {json.dumps(actual[key]):.200}, not {json.dumps(value)}"
            for key, value in self.expected.items()
            if actual[key] != value and key not in own and (key, value) != ("arithmetic", "auto")
        }:
            why = "a swarm's rules are fixed when it is founded"
            if all(key in AMENDABLE for key in contradicted):
                why = "that is its founding value, and only its founder's `dgrpo-node set` changes it"
            raise InputError(
                f"this swarm has {', and '.join(contradicted.values())}; "
                f"{why}, so leave out that flag or preset"
            )
        if self.attack and not manifest.drills:
            raise InputError(NO_DRILLS)
