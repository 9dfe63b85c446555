"""Fetches and judges the anchor that is offered in a pass."""

from collections import Counter
from collections.abc import Iterable

from dgrpo.node.protocol.chain.anchors import UNUSABLE, Distance
from dgrpo.node.protocol.consensus.blocks import Block
from dgrpo.node.protocol.context import Jobs
from dgrpo.node.protocol.jobs import Checked, Download, MeasureAnchor
from dgrpo.node.protocol.messages.blobs import Blob, anchor_name
from dgrpo.node.protocol.messages.limits import SLOWEST_BYTES_PER_SECOND, download_seconds
from dgrpo.node.protocol.messages.signed import Signed
from dgrpo.node.protocol.parts import Parts
from dgrpo.node.protocol.sync.peers import PULL_EVERY
from dgrpo.node.swarm.identity import short

# A link that has just come back may fail a try or two.
TRIES = 3


class Anchoring:
    def __init__(self, parts: Parts, jobs: Jobs) -> None:
        self._parts = parts
        self._context = parts.context
        self._chain = parts.inbox.chain
        self._manifest = self._chain.manifest
        self._jobs = jobs
        self._deadline: float | None = None
        self._failures: Counter[Blob] = Counter()
        # When each download's present try begins.
        self._tried_at: dict[Blob, float] = {}

    def accepts(self, offered: Signed) -> bool | None:
        """Return whether to back the anchor that a contribution names, or None until that is known."""
        context, blob = self._context, offered.contribution.anchor
        if blob is None:
            objection: str | None = "its contribution names no whole file"
        elif distance := self._distance(blob):
            objection = distance.objection(self._manifest)
        else:
            if self._deadline is None:
                self._deadline = context.now + self._manifest.grace + blob.size / SLOWEST_BYTES_PER_SECOND
            if self._failures[blob] < TRIES and not context.has_reached(self._deadline):
                return None
            self._jobs.cancel()
            objection = "it did not arrive in time"
        if objection:
            context.log("warning", f"refused the anchor of {short(offered.signer)}: {objection}")
        return not objection

    def validation(self, block: Block, contributions: Iterable[Signed]) -> Checked | None:
        """Return whether the anchor that a block adopts is false, or None until that is known.

        The download is tried until it succeeds, since an honest member holds any anchor that a block adopts.
        """
        source = self._chain.anchor_source and self._chain.result(block).anchor
        if (offered := next((each for each in contributions if each.signer == source), None)) is None:
            return Checked()
        blob = offered.contribution.anchor
        distance = self._distance(blob) if blob else UNUSABLE
        is_lacking = blob and not distance and self._failures[blob]
        self._parts.discovery.lacks_anchor_at = self._chain.height if is_lacking else None
        if distance is None:
            return None
        objection = distance.objection(self._manifest, beyond_doubt=True)
        return Checked(
            f"it adopts the anchor of {short(offered.signer)}, but {objection}" if objection else ""
        )

    def _distance(self, blob: Blob) -> Distance | None:
        """Download the anchor, again if that fails, and measure it. Return None until that is done."""
        context, height = self._context, self._chain.height
        if blob.size > context.setup.weights_bytes:
            return UNUSABLE
        download = Download(blob, anchor_name(blob), self._parts.peers.reachable())
        began, failures = self._tried_at.setdefault(blob, context.now), self._failures[blob]
        is_here = self._jobs.result(download, blob, failures) if context.has_reached(began) else None
        if is_here:
            return self._jobs.result(MeasureAnchor(blob), blob)
        # A new try asks every peer again, so one that drips cannot be the only source for long.
        if is_here is False or context.has_reached(began + download_seconds(blob.size, failures)):
            self._jobs.cancel_one(Download, blob, failures)
            self._failures[blob] += 1
            self._tried_at[blob] = context.now + PULL_EVERY
            context.wake_by(self._tried_at[blob])
        context.waiting((height, "anchor"), f"fetching the anchor of round {height.round}")
        return None
