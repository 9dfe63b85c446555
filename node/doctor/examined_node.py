"""Describes the node that `doctor` examines: what `start` would be asked to do, and what the home holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dgrpo.node.config.local import Local, published
from dgrpo.node.daemon.plan import Plan
from dgrpo.node.daemon.status import Status
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.protocol.membership.roster import Roster
from dgrpo.node.store.home import Home, Remembered, read_stored
from dgrpo.node.store.read_only_ledger import read_only_ledger
from dgrpo.node.store.recovery import resumable_genesis
from dgrpo.node.swarm.amendable import amended
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.manifest import Manifest


@dataclass(frozen=True)
class UsedHome:
    """The contents of a home that already belongs to a swarm. `status` is None unless its node is running."""

    roster: Roster
    round: int
    me: PeerId
    remembered: Remembered
    status: Status | None
    amended: Mapping[str, Any]


@dataclass(frozen=True)
class ExaminedNode:
    # A founding manifest in the plan still has the user's paths, since those are to be checked.
    plan: Plan
    used_home: UsedHome | None = None
    # This comes from the home, or for a joiner from a peer.
    genesis: Genesis | None = None
    # So do the settings that the founder has changed since.
    amended: Mapping[str, Any] = field(default_factory=dict)
    # A node that is still starting counts as running.
    running: bool = False
    # Why `start` would refuse this home. The other checks are then those of a fresh home.
    home_error: Exception | None = None
    # These two flags have checks of their own, so they are kept out of the plan.
    attack: str | None = None
    dashboard: tuple[str, int] | None = None

    @property
    def manifest(self) -> Manifest | None:
        """The swarm's founding manifest, or None for a joiner that no peer has answered."""
        return self.genesis.manifest if self.genesis else self.plan.founding

    def as_amended(self, manifest: Manifest) -> Manifest:
        return amended(manifest, self.amended) if self.amended else manifest

    def published(self, manifest: Manifest) -> tuple[Manifest, Local]:
        """Move a founder's paths into the local settings. A peer's manifest is never searched for paths."""
        if self.genesis:
            return manifest, self.plan.local.with_revisions_of(self.genesis)
        return published(manifest, self.plan.local)


def read_used_home(home: Home) -> UsedHome | None:
    """Read a home without writing in it. Return None if it belongs to no swarm yet."""
    if (genesis := resumable_genesis(home)) is None:
        return None
    with read_only_ledger(home) as ledger:
        chain = ledger.chain(genesis)
    status = read_stored(home.status_file, Status) if home.is_running() else None
    return UsedHome(
        chain.roster,
        max(0, chain.height.round - 1),
        home.key().peer_id,
        home.remembered(),
        status,
        chain.amendments.settings,
    )
