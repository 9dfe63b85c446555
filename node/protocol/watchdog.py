"""Says why a member is not getting on, and what its operator can do about it."""

from collections.abc import Collection
from dataclasses import dataclass

from dgrpo.node.errors import InputError
from dgrpo.node.protocol.consensus.quorum import tolerated_liars
from dgrpo.node.protocol.membership.attendance import CAUGHT_UP_ROUNDS
from dgrpo.node.protocol.parts import Parts
from dgrpo.node.swarm.identity import PeerId

# A wait is too long after this many times `grace`, and this many rounds' time more.
STUCK_GRACES, STUCK_ROUNDS = 4, 10
# How long a node that can neither replay nor skip waits before it ends, if every peer answers and if not.
STRANDED_SECONDS, STRANDED_WITH_ABSENTEES_SECONDS = 20.0, 300.0
# A node that follows the swarm compares speeds with it over this many seconds and rounds, or more.
RACE_SECONDS, RACE_ROUNDS = 10.0, 5
_ASK_FOR_TRUST = (
    "ask a member whom you trust for a fresh invite and start with --join, "
    "or start with --trust and the digest that its `dgrpo-node status` shows"
)
_FORK = "`dgrpo-node fork` founds a new swarm on this node's weights"


@dataclass(frozen=True)
class Diagnosis:
    advice: str
    # Whether the node will not get on unless something changes.
    is_stuck: bool = False


class Watchdog:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._context = parts.context
        self._inbox = parts.inbox
        self._progressed_at = parts.context.now
        self._stranded_since: float | None = None
        # When a comparison of speeds began, the swarm's round then, and the rounds replayed since.
        self._race: tuple[float, int] | None = None
        self._replayed = 0
        # The seconds that a round takes here and in the swarm, if this node is losing ground.
        self._too_slow: tuple[float, float] | None = None

    @property
    def swarm_round(self) -> int:
        """The highest round that this node's ledger shows, or that more peers claim than may lie."""
        chain, links = self._inbox.chain, self._parts.peers.links.values()
        claims = sorted(
            (link.height.round for link in links if link.height and not link.trouble), reverse=True
        )
        return max([chain.height.round, *claims[tolerated_liars(len(chain.voters)) :]])

    @property
    def is_too_slow(self) -> bool:
        return self._too_slow is not None

    def note_progress(self) -> None:
        """Note that a commit has been applied, or that the node has skipped ahead."""
        now, chain, swarm_round = self._context.now, self._inbox.chain, self.swarm_round
        self._progressed_at = now
        if swarm_round - chain.height.round <= CAUGHT_UP_ROUNDS:
            self._race = self._too_slow = None
        elif self._race is None:
            self._race, self._replayed = (now, swarm_round), 0
        else:
            self._replayed += not chain.refill
            seconds, rounds = now - self._race[0], swarm_round - self._race[1]
            if seconds >= RACE_SECONDS and max(rounds, self._replayed) >= RACE_ROUNDS:
                is_losing = 0 < self._replayed <= rounds
                self._too_slow = (seconds / self._replayed, seconds / rounds) if is_losing else None
                self._race, self._replayed = (now, swarm_round), 0

    def require_a_way_on(self) -> None:
        """Raise if the peers no longer hold the next round, and nothing that they offer is trusted."""
        if not (witnesses := self._left_behind_by()):
            self._stranded_since = None
            return
        if self._stranded_since is None:
            self._stranded_since = self._context.now
            self._context.log("warning", self._stranded_advice(witnesses))
        others = [peer for peer in self._inbox.chain.voters if peer != self._context.me]
        # One peer's word ends nothing, unless it is all that is left of the roster.
        if self._parts.discovery.trust.is_convinced_by(witnesses, self._context.me) or (
            others and set(others) <= set(witnesses)
        ):
            all_answer = all(link.answers for link in self._parts.peers.links.values())
            seconds = STRANDED_SECONDS if all_answer else STRANDED_WITH_ABSENTEES_SECONDS
            if self._context.has_reached(self._stranded_since + seconds):
                raise InputError(self._stranded_advice(witnesses))

    def diagnose(self, now: float, unheard: Collection[PeerId] = ()) -> Diagnosis | None:
        """Return what the operator should know about the present wait, or None if there is no wait.

        `unheard` are peers that have fallen silent, though no call to them has failed yet.
        """
        chain, parts = self._inbox.chain, self._parts
        if self._too_slow:
            return Diagnosis(self._speed_advice(*self._too_slow), is_stuck=True)
        if not self._context.activity.is_wait:
            return None
        is_overdue = now - self._progressed_at > self._longest_wait()
        if witnesses := self._left_behind_by():
            is_long = self._stranded_since is not None and now - self._stranded_since > STRANDED_SECONDS / 2
            return Diagnosis(self._stranded_advice(witnesses), is_stuck=is_long or is_overdue)
        if parts.discovery.has_offer:
            advice = "the download goes on by itself; a larger snapshot_every gives a slow link more time"
            return Diagnosis(advice, is_stuck=is_overdue and parts.discovery.failures > 1)
        failing = [peer for peer, link in parts.peers.links.items() if link.trouble]
        silent = [peer for peer in chain.voters if peer in failing or peer in unheard]
        if len(chain.voters) - len(silent) < chain.quorum:
            return Diagnosis(self._quorum_advice(silent), is_stuck=True)
        if chain.height.round == 0:
            return Diagnosis(
                "the swarm starts once enough have joined; its founder's `dgrpo-node invite` admits them"
            )
        if self._context.me not in chain.members and not is_overdue:
            return self._diagnose_joining(now)
        if parts.objection:
            return Diagnosis(
                f"this node votes against the block, as {parts.objection}; if that lasts, {_FORK}", is_overdue
            )
        if is_overdue:
            return Diagnosis(
                f"the peers answer but the round does not end; read their logs, or {_FORK}", True
            )
        return Diagnosis("nothing need be done yet, as the round goes on without members that are late")

    def _diagnose_joining(self, now: float) -> Diagnosis:
        chain, asking_since = self._inbox.chain, self._parts.attendance.asking_since
        if (barred := chain.roster.barred_until(self._context.me)) >= chain.height.round:
            return Diagnosis(
                f"this node has left or been dropped too often, and can rejoin after round {barred}"
            )
        if asking_since is not None and now - asking_since > self._longest_wait():
            return Diagnosis(
                "the members do not admit this node; their logs say why, and a fresh invite may help", True
            )
        return Diagnosis("it joins by itself once it has caught up, which a fresh invite can hasten")

    def _longest_wait(self) -> float:
        chain, parts = self._inbox.chain, self._parts
        manifest = chain.manifest
        a_round = max(parts.attendance.round_seconds, parts.pace.seconds_per_slot * manifest.slots)
        return STUCK_GRACES * manifest.grace * 2.0**chain.progress.restarts + STUCK_ROUNDS * a_round

    def _left_behind_by(self) -> list[PeerId]:
        """Return the peers that are ahead without what this node needs, if it has no other way on."""
        parts, height = self._parts, self._inbox.chain.height
        lacks_anchor = parts.discovery.lacks_anchor_at == height
        ahead = {
            peer: link
            for peer, link in parts.peers.links.items()
            if link.answers and link.is_ahead_of(height)
        }
        beyond = [
            peer
            for peer, link in ahead.items()
            if link.first_round > height.round or (lacks_anchor and link.offer_round > height.round)
        ]
        if not beyond or parts.discovery.can_replay or parts.discovery.has_offer:
            return []
        # With a quorum at its own height, it needs nobody who claims to be further on.
        chain, links = self._inbox.chain, parts.peers.links.items()
        level = {self._context.me, *(peer for peer, link in links if link.answers and link.height == height)}
        return [] if len(level.intersection(chain.voters)) >= chain.quorum else beyond

    def _stranded_advice(self, witnesses: list[PeerId]) -> str:
        return (
            f"{self._parts.peers.names(witnesses)} cannot give what round {self._inbox.chain.height.round} "
            f"needs, and this node trusts no snapshot that they offer; {_ASK_FOR_TRUST}"
        )

    def _quorum_advice(self, silent: list[PeerId]) -> str:
        chain, names = self._inbox.chain, self._parts.peers.names(silent)
        answering, voters = len(chain.voters) - len(silent), len(chain.voters)
        return (
            f"{answering} of {voters} members answer, and {chain.quorum} must; start or reconnect {names}. "
            f"If that cannot be done, {_FORK}"
        )

    def _speed_advice(self, own_seconds: float, swarm_seconds: float) -> str:
        return (
            f"this node cannot catch up, as it takes {own_seconds:.2g} s for a round and the swarm "
            f"{swarm_seconds:.2g} s; give it a faster --device or more --threads, or have the members fork "
            "with a min_members that includes it, since a swarm waits for those who are in it"
        )
