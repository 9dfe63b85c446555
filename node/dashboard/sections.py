"""Chooses what the page's sections hold: the banner, the held-out answers, the events and the evidence."""

from typing import NamedTuple

from dgrpo.node.daemon.condition import Tone, condition_of
from dgrpo.node.daemon.status import Status
from dgrpo.node.daemon.wording import check_label, seconds_text
from dgrpo.node.dashboard.health import Health
from dgrpo.node.dashboard.timeline import Timeline
from dgrpo.node.metrics.measures import Rejection
from dgrpo.node.metrics.samples import LATEST_NOTE, START_NOTE, Answer
from dgrpo.node.swarm.identity import PeerId, short

EVENTS_SHOWN = 40
EVICTED_SHOWN = 16
_TITLES = {"removed": "Removed by the founder", "failed": "Stopped on an error", "left": "Left the swarm"}


class Banner(NamedTuple):
    tone: Tone
    title: str
    # Commands stand between backticks.
    detail: str
    advice: str = ""


class Event(NamedTuple):
    round: int
    tone: str
    text: str


def banner(health: Health, status: Status | None, *, live: bool) -> Banner:
    """Return the page's first line. A report of a running node does not look as if it were live."""
    if status is None:
        title = "Status unknown" if health.phase == "unknown" else health.phase.capitalize()
        return Banner("slow" if health.phase == "starting" else "bad", title, health.reason)
    name, tone, detail = condition_of(status)
    title, advice = _TITLES.get(name, name.capitalize()), status.advice or ""
    if name in ("waiting", "starting"):
        detail = detail.removeprefix(name).strip()
    if name == "catching up":
        detail += f"; the swarm is in round {status.swarm_round:,}" if status.swarm_round else ""
    if name in ("waiting", "stuck", "no quorum") and (status.waited_seconds or 0) >= 1:
        advice = "" if advice == detail else advice
        advice = f"It has waited {seconds_text(status.waited_seconds or 0)}" + (advice and f"; {advice}")
    if not live and status.phase != "stopped":
        return Banner("idle", "Saved mid-run", f"{title} at the time: {detail}")
    return Banner(tone, title, detail, "" if name == "silent" or advice == detail else advice)


def held_out_answers(timeline: Timeline) -> list[list[tuple[int, Answer]]]:
    """Return each held-out question's first and latest answer, with their rounds.

    A question whose reward has moved as the mean has comes first, whether that is for better or for worse.
    """
    kept = [timeline.samples[name] for name in (START_NOTE, LATEST_NOTE) if name in timeline.samples]
    samples = {each.round: each.answers for each in kept}
    questions = [list(zip(samples, own, strict=True)) for own in zip(*samples.values(), strict=False)]
    means = [timeline.held_out[at].reward or 0 for at in samples if at in timeline.held_out]
    trend = means[-1] - means[0] if means else 0
    return sorted(
        questions, key=lambda own: trend * ((own[-1][1].reward or 0) - (own[0][1].reward or 0)) <= 0
    )


def events(status: Status, timeline: Timeline) -> list[Event]:
    """Return what has changed in the swarm, the newest first."""
    found = []
    for at, peer, has_joined in timeline.roster_changes:
        if has_joined or (peer not in status.evicted and status.removed.get(peer) != at):
            found.append(
                Event(at, "idle", f"{short(peer)} {'joined' if has_joined else 'left, or was dropped'}")
            )
    for peer, record in timeline.strike_records.items():
        found += [
            Event(at, "slow", f"{short(peer)} got a strike: {check_label(each.check)}")
            for at, each in record.strikes.items()
        ]
    found += [
        Event(at, "bad", f"{short(peer)} was evicted for cheating") for peer, at in status.evicted.items()
    ]
    found += [
        Event(at, "idle", f"{short(peer)} was removed by the founder") for peer, at in status.removed.items()
    ]
    if status.alarm_round:
        found.append(Event(status.alarm_round, "bad", "The stability alarm was first raised"))
    amendments = [
        Event(each.round - 1, "amended", f"Amendment: {each.text}")
        for each in status.amendments
        # A removal is listed already.
        if each.round - 1 not in status.removed.values()
    ]
    # Comings and goings never crowd out an amendment.
    return _newest_first([*reversed(_newest_first(found)[:EVENTS_SHOWN]), *amendments])


def evidence(status: Status, timeline: Timeline) -> list[tuple[PeerId, list[tuple[int, Rejection]]]]:
    """Return the latest evicted peers, each with the strikes that this node saw. The newest are first."""
    evicted = sorted(status.evicted, key=status.evicted.__getitem__, reverse=True)[:EVICTED_SHOWN]
    records = timeline.strike_records
    return [(peer, list(records[peer].strikes.items())[::-1] if peer in records else []) for peer in evicted]


def other_rejections(status: Status, timeline: Timeline) -> list[tuple[int, Rejection]]:
    """Return the latest rejections, without those that are shown as evidence."""
    shown = [each for _, strikes in evidence(status, timeline) for each in strikes]
    return [each for each in timeline.rejections if each not in shown]


def _newest_first(found: list[Event]) -> list[Event]:
    return sorted(found, key=lambda each: each.round)[::-1]
