"""Keeps the operator informed: the status file, and a log line whenever a wait grows long."""

import asyncio
import logging
import time
from collections import Counter
from typing import Literal

from dgrpo.node.daemon.evidence import StrikeRecord
from dgrpo.node.daemon.plan import Plan
from dgrpo.node.daemon.standing import Standing
from dgrpo.node.daemon.startup import Resources
from dgrpo.node.daemon.status import (
    CONNECTED,
    CONNECTING,
    EVICTED,
    GONE,
    REMOVED,
    SILENT,
    THIS_NODE,
    PeerStatus,
    Phase,
    Status,
    amendment_statuses,
)
from dgrpo.node.daemon.transfer import Downloads
from dgrpo.node.metrics.measures import Tally
from dgrpo.node.protocol.chain.pieces import liars_withstood, replicas_among
from dgrpo.node.protocol.context import STARTING, Activity
from dgrpo.node.protocol.events import Called, Event, Stop
from dgrpo.node.protocol.member import Member
from dgrpo.node.protocol.messages.signed import Kind
from dgrpo.node.protocol.watchdog import Diagnosis
from dgrpo.node.store.files import replacing
from dgrpo.node.swarm.identity import PeerId

log = logging.getLogger(__name__)

WRITE_EVERY = 0.5
# While the node stays at one step, only every second of those writes is made.
IDLE_WRITE_EVERY = 2 * WRITE_EVERY
# A peer calls every second, and answers at once whatever it computes. A call to it fails only after a minute.
SILENT_PEER_SECONDS = 5.0
FIRST_REMINDER = 10.0
LONGEST_SILENCE = 300.0
# Every round has a few short waits, which are part of training.
ROUTINE_WAIT = 3.0
EVICTED_SHOWN = FORMER_SHOWN = 16
AMENDMENTS_SHOWN = 32
_NO_STRIKES = StrikeRecord()


class Monitor:
    def __init__(
        self, plan: Plan, member: Member, standing: Standing, downloads: Downloads, node: Resources
    ) -> None:
        self._home = plan.home
        self._planned_rounds = plan.rounds
        self._context = member.context
        self._inbox = member.inbox
        self._parts = member.parts
        self._standing = standing
        self._downloads = downloads
        self._network = node.network
        self._worker = node.worker
        self._watchdog = member.watchdog
        self._asked_to: Literal["pause", "leave"] | None = None
        self._called_at: dict[PeerId, float] = {}

    def after_step(self, event: Event) -> None:
        """Note who has called, whether the node is to stop, and for which members it now waits."""
        if isinstance(event, Called) and event.caller in self._parts.peers.links:
            self._called_at[event.caller] = self._context.now
        elif isinstance(event, Stop) and self._asked_to != "leave":
            self._asked_to = "leave" if event.for_good else "pause"
        self._standing.stopwatch.wait_for(self._awaited())

    async def run(self) -> None:
        """Keep the status file fresh, and log a wait at growing intervals and when the node gets stuck."""
        since, remind_after, was_stuck = None, FIRST_REMINDER, False
        written, written_at = None, 0.0
        while True:
            activity, diagnosis = self._activity(), self._diagnosis()
            if activity != written or time.monotonic() - written_at >= IDLE_WRITE_EVERY:
                written, written_at = activity, time.monotonic()
                self.write()
            waited, is_stuck = time.monotonic() - activity.since, bool(diagnosis and diagnosis.is_stuck)
            if activity.since != since:
                since, remind_after = activity.since, FIRST_REMINDER
            if diagnosis and (waited >= remind_after or (is_stuck and not was_stuck)):
                fields = {
                    "event": "waiting",
                    "seconds": round(waited),
                    "advice": diagnosis.advice,
                    "stuck": is_stuck,
                }
                message = f"{self._describe(activity)}, for {waited:.0f} s now; {diagnosis.advice}"
                log.log(
                    logging.WARNING if is_stuck else logging.INFO, "%s", message, extra={"fields": fields}
                )
                remind_after = max(remind_after, waited + min(max(waited, FIRST_REMINDER), LONGEST_SILENCE))
            was_stuck = is_stuck
            await asyncio.sleep(WRITE_EVERY)

    def write(self, stopped: str | None = None) -> None:
        """Write the status file. `stopped` is the last state of a node that is ending."""
        with replacing(self._home.status_file, durable=False) as draft:
            draft.write_text(self._status(stopped).model_dump_json(), encoding="utf-8")

    def _activity(self) -> Activity:
        return self._standing.activity or self._context.activity

    def _awaited(self) -> list[PeerId]:
        """Return the members that the open round waits for. Any that do not answer are the ones to blame."""
        activity, me, links = self._context.activity, self._context.me, self._parts.peers.links
        if not activity.peers or me not in self._inbox.chain.members:
            return []
        awaited = [peer for peer in activity.peers if peer in links]
        return [peer for peer in awaited if links[peer].trouble or self._silence(peer)] or awaited

    def _silence(self, peer: PeerId) -> float | None:
        """Return for how long a peer has neither answered nor called, if that is too long."""
        link = self._parts.peers.links.get(peer)
        if not (link and link.pull and link.height) or link.trouble:
            return None
        seconds = time.monotonic() - max(link.pull.started, self._called_at.get(peer, 0.0))
        return seconds if seconds >= SILENT_PEER_SECONDS else None

    def _diagnosis(self) -> Diagnosis | None:
        if hang := self._worker.hang():
            return Diagnosis(hang, is_stuck=True)
        if self._standing.is_stopping:
            return None
        diagnosis = self._watchdog.diagnose(
            time.monotonic(), [*filter(self._silence, self._parts.peers.links)]
        )
        # Checking a large contribution is work, not a wait.
        is_routine = self._is_checking() or self._standing.activity or self._is_brief(self._activity())
        return None if is_routine and not self._watchdog.is_too_slow else diagnosis

    def _is_brief(self, activity: Activity) -> bool:
        return time.monotonic() - activity.since < ROUTINE_WAIT

    def _describe(self, activity: Activity) -> str:
        text = activity.text.replace("{peers}", self._parts.peers.names(activity.peers))
        fetched = self._downloads.progress()
        return f"{text}: {fetched}" if fetched and activity.is_wait and not activity.peers else text

    def _phase(self, activity: Activity) -> Phase:
        chain = self._inbox.chain
        if self._worker.hang():
            return "waiting"
        if self._standing.is_stopping:
            return "stopping"
        if activity.text == STARTING:
            return "starting"
        if self._watchdog.swarm_round > self._standing.round + 2:
            return "catching up"
        if chain.height.round == 0:
            return "waiting" if activity.is_wait else "starting"
        is_held_up = activity.is_wait and not self._is_brief(activity) and not self._is_checking()
        return "waiting" if is_held_up or self._context.me not in chain.members else "training"

    def _is_checking(self) -> bool:
        """Return whether the node waits for its own work: every contribution is in, and no report out."""
        pool = self._inbox.pool
        arrived = pool.chain.awaited <= pool.firsts(pool.chain.work_kind).keys()
        is_member = self._context.me in pool.chain.members
        return is_member and arrived and self._context.me not in pool.firsts(Kind.REPORT)

    def _status(self, stopped: str | None) -> Status:
        chain, activity, standing = self._inbox.chain, self._activity(), self._standing
        phase, taught = "stopped" if stopped else self._phase(activity), standing.last_with_signal
        standing.keeps_up = phase in ("training", "waiting") and self._context.me in chain.members
        diagnosis, point = None if stopped else self._diagnosis(), self._parts.sync_points.latest()
        claim = self._parts.sync_points.claim(point) if point else None
        evicted = sorted(chain.roster.evicted, key=chain.roster.evicted.__getitem__)
        work, listed = standing.workload.work(), {*chain.members, *evicted}
        former = [peer for peer in (work.sampled if work else ()) if peer not in listed]
        return Status(
            peer_id=self._context.me,
            swarm_id=chain.genesis.swarm.hex(),
            running=not stopped,
            phase=phase,
            state=stopped or self._describe(activity),
            round=standing.round,
            weights_digest=standing.weights_digest,
            members=len(chain.members),
            tolerated_liars=liars_withstood(chain.genesis.manifest, len(chain.voters)),
            replicas=replicas_among(chain.genesis.manifest, len(chain.members)),
            member=self._context.me in chain.members,
            may_invite=chain.roster.may_invite(self._context.me),
            addresses=self._network.directory.addresses,
            reward=standing.last.reward,
            rewards=standing.last.rewards,
            length=standing.last.length,
            held_out=standing.held_out,
            refused={**sum(self._inbox.refusals.values(), Counter())},
            peers=[self._peer(member) for member in chain.members],
            evicted=dict(chain.roster.evicted),
            amendments=amendment_statuses(chain.amendments)[-AMENDMENTS_SHOWN:],
            stop_round=chain.amendments.stop_round,
            unfinished=self._unfinished(),
            removed=dict(chain.roster.removed),
            tolerated_absentees=len(chain.voters) - chain.quorum,
            first_round=standing.first_round,
            drift=max(self._parts.drift.values(), default=None),
            anchor_round=chain.anchors.last_round or None,
            anchor_bytes=standing.anchor_bytes,
            bytes_sent=self._network.tunnel.bytes_sent,
            bytes_received=self._network.tunnel.bytes_received,
            messages_received=self._inbox.messages_received,
            stability=taught.stability if taught else None,
            gradient_norm=taught.gradient_norm if taught else None,
            alarm_round=standing.alarm_round,
            alarm=standing.alarm,
            halted_at=standing.halted_at,
            waiting_for=list(activity.peers) if phase == "waiting" else [],
            waited_seconds=time.monotonic() - activity.since if phase == "waiting" or diagnosis else None,
            advice=diagnosis.advice if diagnosis else None,
            stuck=bool(diagnosis and diagnosis.is_stuck),
            trust_digest=claim.digest.hex() if claim else None,
            trust_round=point.round if point and claim else None,
            swarm_round=self._watchdog.swarm_round if phase == "catching up" else None,
            speed=standing.speed,
            planned_rounds=self._planned_rounds,
            asked_to=self._asked_to,
            work=work,
            former_peers=[self._peer(peer) for peer in former[-FORMER_SHOWN:]],
            evicted_peers=[self._peer(peer) for peer in evicted[-EVICTED_SHOWN:]],
        )

    def _unfinished(self) -> list[PeerId]:
        chain = self._inbox.chain
        if not chain.is_stopped:
            return []
        return sorted(chain.roster.welcome - {self._context.me, *self._parts.peers.seen_at(chain.height)})

    def _peer(self, peer: PeerId) -> PeerStatus:
        link, tally = self._parts.peers.links.get(peer), self._standing.totals.get(peer, Tally())
        taught, silence = self._standing.last_with_signal, self._silence(peer)
        record = self._standing.strike_records.get(peer, _NO_STRIKES)
        if peer in self._inbox.chain.roster.evicted:
            # The record outlives the rounds that its totals are of.
            state, tally = EVICTED, record.tally if record.strikes else tally
        elif peer != self._context.me and peer not in self._inbox.chain.members:
            state = REMOVED if peer in self._inbox.chain.roster.removed else GONE
        elif silence:
            state = SILENT
        elif peer == self._context.me:
            state = THIS_NODE
        else:
            state = (link.trouble or (CONNECTED if link.height else "")) if link else ""
        return PeerStatus(
            peer_id=peer,
            me=peer == self._context.me,
            link=state or CONNECTING,
            latency_ms=1000 * link.latency if link and link.latency and not silence else None,
            completions=tally.completions,
            rejected=tally.rejected,
            missing=tally.missing,
            unscored=tally.unscored,
            reward=tally.reward,
            length=tally.length,
            refused={**self._inbox.refusals.get(peer, {})},
            strikes=list(self._inbox.chain.roster.strikes.get(peer, ())),
            addresses=self._network.directory.known.get(peer, []),
            drift=self._parts.drift.get(peer),
            delayed_seconds=self._network.tunnel.allowance(peer, calling=True).delayed_seconds,
            votes=peer in self._inbox.chain.voters,
            share=self._inbox.chain.share_of(peer),
            speed=self._inbox.chain.speeds.get(peer),
            stability=taught.sender_stability.get(peer) if taught else None,
            accepted_shares=tally.accepted_shares,
            rejected_shares=tally.rejected_shares,
            reasons=tally.reasons,
            silent_seconds=silence if state == SILENT else None,
            struck_for={at: each.check for at, each in record.strikes.items()},
        )
