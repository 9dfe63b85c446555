"""Lays out a node's status for the `status` and `peers` commands."""

from collections.abc import Iterator, Mapping

from rich.console import Group, RenderableType
from rich.text import Text

from dgrpo.node.cli.views.terminal import labelled, number, table
from dgrpo.node.daemon.condition import Tone, activity_text, condition_of
from dgrpo.node.daemon.observing import NoStatus
from dgrpo.node.daemon.status import KILLED, LINKS, UNMEASURED, PeerStatus, Status
from dgrpo.node.daemon.wording import (
    check_meaning,
    delay_text,
    duration_text,
    liars_text,
    round_text,
    seconds_text,
    speedup_text,
    time_parts,
)
from dgrpo.node.escaping import escaped
from dgrpo.node.metrics.measures import Stability, merit
from dgrpo.node.swarm.identity import short

_COLOURS: dict[Tone, str] = {"good": "green", "done": "blue", "slow": "yellow", "bad": "red", "idle": ""}


def headline(status: Status | NoStatus) -> str:
    """Return the first line of both views, which says whether the node is working."""
    if isinstance(status, NoStatus):
        return f"{status.phase}: {status.state}"
    (name, _, detail), at = condition_of(status), f"round {round_text(status)}"
    match name:
        case "training":
            company = "alone" if status.members == 1 else f"among {status.members} members"
            return f"training: {at}, {company}" + ("; the alarm is raised" if status.alarm else "")
        case "catching up":
            applied = f"round {status.round} is applied"
            return f"catching up: {applied}, and the swarm is in round {status.swarm_round}"
        case "waiting" | "no quorum" | "stuck":
            _, is_said, what = status.state.partition("waiting")
            so_far = f"; {status.waited_seconds:.0f} s so far" if (status.waited_seconds or 0) >= 1 else ""
            cause = "" if name == "waiting" else f"; {name}"
            return f"waiting{what if is_said else f': {activity_text(status)}'}{so_far}{cause}"
        case "starting":
            return detail if detail.startswith("starting") else f"starting: {detail}"
        case "silent" | "finishing" | "stopping":
            return f"{name}: {detail}"
        case "finished":
            return f"finished: {at}; {detail}"
        case "evicted":
            at = f"round {status.evicted[status.peer_id]}"
            return f"evicted in {at} for cheating; `dgrpo-node replay` checks the evidence"
        case "removed":
            return f"removed by the founder after round {status.removed[status.peer_id]}"
        case "halted":
            return f"halted by the members' agreement; round {status.halted_at} was the last good one"
        case "crashed":
            return f"{KILLED} after {at}"
        case "failed":
            return f"stopped after {at}: {detail}"
        case "paused" | "left" | "stopped":
            if status.state.startswith(UNMEASURED):
                return f"stopped after {at}, before it had measured that round"
            return f"{name} after {at}"


def status_view(status: Status | NoStatus) -> Group:
    """Return the headline, and a labelled line for each fact that is known."""
    if isinstance(status, NoStatus):
        known = {"name": status.name, "peer id": status.peer_id, "addresses": ", ".join(status.addresses)}
        return Group(_headline(status), labelled((label, value) for label, value in known.items() if value))
    return Group(
        _headline(status), labelled((label, value) for label, value in _status_lines(status) if value)
    )


def peers_view(status: Status | NoStatus) -> Group:
    """Return the headline, a table of the members, notes on them, and their stability monitors."""
    if isinstance(status, NoStatus):
        return Group(_headline(status))
    listed = {peer.peer_id: peer for peer in (*status.peers, *status.former_peers, *status.evicted_peers)}
    headings = ("peer", "link", "ms", "work", "rejected", "reward", "length", "strikes")
    parts: list[RenderableType] = [
        _headline(status),
        "",
        table(headings, (_row(each, status) for each in listed.values())),
    ]
    notes = [(peer.name, "; ".join(_notes(peer, status))) for peer in listed.values()]
    notes += [
        (short(peer), f"evicted in round {at}") for peer, at in status.evicted.items() if peer not in listed
    ]
    unlisted = {peer: at for peer, at in status.removed.items() if peer not in listed}
    notes += [(short(peer), f"removed by the founder after round {at}") for peer, at in unlisted.items()]
    checks = {check for peer in listed.values() for check in (*peer.reasons, *peer.struck_for.values())}
    notes += [(check, check_meaning(check)) for check in sorted(checks)]
    if notes := [(name, note) for name, note in notes if note]:
        parts += ["", labelled(notes)]
    if monitors := {peer.name: _monitors(peer.stability) for peer in listed.values() if peer.stability}:
        columns = dict.fromkeys(column for each in monitors.values() for column in each)
        rows = [(name, *(each.get(column, "-") for column in columns)) for name, each in monitors.items()]
        parts += ["", table(("stability", *columns), rows)]
    return Group(*parts)


def _headline(status: Status | NoStatus) -> Text:
    if isinstance(status, NoStatus):
        tone: Tone = "good" if status.phase == "relaying" else "slow" if status.running else "idle"
    else:
        tone = "bad" if status.alarm and status.running else condition_of(status).tone
    return Text(escaped(headline(status)), style=f"bold {_COLOURS[tone]}")


def _status_lines(status: Status) -> Iterator[tuple[str, str | None]]:
    yield "now", activity_text(status) if condition_of(status).name in ("training", "catching up") else None
    if status.stuck:
        yield "stuck", f"for {status.waited_seconds or 0:.0f} s: {status.advice}"
    else:
        yield "advice", status.advice
    yield "name", status.name
    yield "round", f"{round_text(status)} (reward {number(status.reward)}, length {number(status.length, 1)})"
    if status.speed:
        yield "speed", f"{seconds_text(status.speed.round_seconds)} a round; {speedup_text(status)}"
    elif status.phase == "training":
        yield "speed", "unknown, until a whole round has been timed"
    yield from _pace_lines(status)
    yield "held-out", _held_out(status)
    yield from _stability_lines(status)
    yield "members", _members(status)
    yield "evicted", ", ".join(f"{short(peer)} in round {at}" for peer, at in status.evicted.items())
    yield "removed", ", ".join(f"{short(peer)} after round {at}" for peer, at in status.removed.items())
    for place, each in enumerate(status.amendments):
        yield "" if place else "amended", f"after round {each.round - 1}: {each.text}"
    if status.drift is not None:
        anchors = f"; last anchored in round {status.anchor_round}" if status.anchor_round else ""
        yield "drift", f"{status.drift:.2g}{anchors}"
    yield "dashboard", status.dashboard
    yield "ledger", f"from round {status.first_round}" if status.first_round else "whole"
    yield "weights", status.weights_digest
    yield "trust", status.trust_digest and f"{status.trust_digest} (before round {status.trust_round})"
    yield "peer id", status.peer_id
    yield "swarm id", status.swarm_id
    yield "addresses", ", ".join(status.addresses)
    yield "refused", f"messages: {_counts(status.refused)}" if status.refused else None


def _pace_lines(status: Status) -> Iterator[tuple[str, str]]:
    if status.seconds_left:
        yield "time left", f"about {duration_text(status.seconds_left)}"
    if status.speed:
        yield "time", ", ".join(f"{part:.0%} {name}" for name, part in time_parts(status.speed))
    for place, delay in enumerate(status.work.slowed_by if status.work else ()):
        yield "" if place else "slowed by", f"{delay.name} {delay_text(delay, status)}"


def _held_out(status: Status) -> str:
    """Return the first, the best and the last held-out reward as one line."""
    rewards = {at: each.reward for at, each in sorted(status.held_out.items())}
    if not rewards:
        return ""
    # As in `export`, the later round wins a tie, and rounds after a halt's last good one do not count.
    good = [at for at in rewards if status.halted_at is None or at <= status.halted_at]
    best = max(good, key=lambda at: merit(at, rewards[at]), default=None)
    return ", ".join(
        f"{number(rewards[at])} at round {at}" + (" (best)" if at == best and len(rewards) > 1 else "")
        for at in rewards
        if at in (min(rewards), best, max(rewards))
    )


def _members(status: Status) -> str:
    absentees = f"the swarm goes on with up to {status.tolerated_absentees} away, liars included"
    if not status.tolerated_absentees:
        absentees = "the swarm waits if any is away"
    return f"{status.members}; {liars_text(status)}; {absentees}"


def _stability_lines(status: Status) -> Iterator[tuple[str, str]]:
    if status.alarm:
        yield "alarm", f"first raised in round {status.alarm_round}: {status.alarm.message}"
    elif status.alarm_round:
        yield "alarm", f"first raised in round {status.alarm_round}, and quiet now"
    if not (seen := status.stability):
        return
    norm = "" if status.gradient_norm is None else f", gradient norm {status.gradient_norm:.3g}"
    yield "stability", f"J {seen.j:.3g}, clipped {seen.clipped:.1%}, entropy {seen.entropy:.3f}{norm}"
    if seen.rho_mean is not None:
        spread = f"{seen.rho_mean:.4f} (sd {number(seen.rho_std, 4)})"
        yield "rho", f"{spread} over {seen.tokens} tokens; discrepancy {seen.discrepancy or 0:.2g}"
    for each in seen.rho_buckets:
        if each.tokens:
            spread = f"{each.rho_mean:.4f} (sd {each.rho_std:.4f})"
            yield "", f"{spread} over {each.tokens} of probability up to {each.up_to:g}"


def _monitors(seen: Stability) -> dict[str, str]:
    shown = {
        "tokens": str(seen.tokens),
        "J": f"{seen.j:.2g}",
        "clipped": f"{seen.clipped:.1%}",
        "entropy": number(seen.entropy),
        "gradient": f"{seen.logit_gradient_norm:.2g}",
    }
    if seen.rho_mean is None:
        return shown
    return shown | {"rho": number(seen.rho_mean), "sd": number(seen.rho_std)}


def _row(peer: PeerStatus, status: Status) -> tuple[object, ...]:
    rejected = peer.rejected_shares
    return (
        peer.name,
        # The reason is too long for a column, so it goes into the notes.
        peer.link if peer.link in LINKS else "down",
        number(peer.latency_ms, 0),
        f"{status.work.sampled.get(peer.peer_id, 0):.0%}" if status.work else "-",
        "-" if rejected is None else f"{rejected} of {rejected + (peer.accepted_shares or 0)}",
        number(peer.reward),
        number(peer.length, 1),
        len(peer.strike_rounds),
    )


def _notes(peer: PeerStatus, status: Status) -> Iterator[str]:
    if peer.peer_id in status.evicted:
        yield f"evicted in round {status.evicted[peer.peer_id]}"
    if peer.peer_id in status.removed:
        yield f"removed by the founder after round {status.removed[peer.peer_id]}"
    if peer.link not in LINKS:
        yield peer.link
    if peer.silent_seconds:
        yield f"silent for {seconds_text(peer.silent_seconds)}"
    if peer.rejected:
        reasons = f" ({_counts(peer.reasons)})" if peer.reasons else ""
        yield f"{peer.rejected} of {peer.completions} completions rejected{reasons}"
    if struck := peer.strike_rounds:
        checks = ", ".join(sorted({peer.struck_for[at] for at in struck if at in peer.struck_for}))
        yield f"struck in round{'s' * (len(struck) > 1)} {', '.join(map(str, struck))}" + (
            checks and f" ({checks})"
        )
    for delay in status.work.slowed_by if status.work else ():
        if delay.peer_id == peer.peer_id:
            yield delay_text(delay, status)
    if peer.missing:
        yield f"{peer.missing} completions missing"
    if peer.unscored:
        yield f"{peer.unscored} completions unscored"
    if peer.speed is not None:
        yield f"a share of {peer.share}, at {peer.speed} slots an hour"
    # Late messages are left out, since every healthy swarm has some.
    if refused := {reason: count for reason, count in peer.refused.items() if reason != "late"}:
        yield f"messages refused: {_counts(refused)}"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in sorted(counts.items()))
