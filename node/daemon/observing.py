"""A node as seen from outside: its last status, set right by whether it still runs."""

import time
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from dgrpo.node.daemon.condition import condition_of
from dgrpo.node.daemon.status import EVICTED, KILLED, THIS_NODE, UNKNOWN, UNMEASURED, Status
from dgrpo.node.errors import InputError
from dgrpo.node.store.home import Home, read_stored
from dgrpo.node.swarm.identity import PeerId, short

# A node that has been silent for this long is no longer taken to be in its last phase.
STALE_SECONDS = 30.0
LOADING = "loading; the node's log says what it waits for"


class NoStatus(BaseModel):
    """What can be said of a home that has no status: a relay's, or a node's that has yet to write one."""

    running: bool
    phase: Literal["starting", "relaying", "stopped"]
    state: str
    # Of a relay.
    peer_id: PeerId | None = None
    name: str | None = None
    addresses: list[str] = []


def observe(
    home: Home, stale_seconds: float = STALE_SECONDS, *, has_ended: bool = False
) -> Status | NoStatus:
    """Return a home's status, corrected for a node that has been killed, is starting again or is silent.

    `has_ended` is for the node's own process, which holds the lock until its last moment.
    """
    running = not has_ended and home.is_running()
    # Before it is read, so that an earlier run's status is never given a later one's date.
    written_at = home.status_file.stat().st_mtime if running and home.status_file.exists() else 0.0
    if (now := read_stored(home.status_file, Status, "`start` writes it again")) is None:
        return _without_status(home, running)
    is_live = running and now.running and written_at >= home.locked_at()
    if is_live:
        now.age_seconds = max(0.0, time.time() - written_at)
    elif running and written_at < home.locked_at():
        now.phase, now.state, now.asked_to = "starting", LOADING, None
    elif now.phase == "stopping":
        now.phase, now.state = "stopped", f"{UNMEASURED} round {now.round}"
    else:
        now.phase, now.state = "stopped", KILLED if now.running else now.state
    condition = condition_of(now)
    if now.age_seconds > stale_seconds:
        now.phase, now.state = "starting", condition.detail
    if now.phase in ("starting", "stopped"):
        now.waiting_for, now.waited_seconds, now.swarm_round = [], None, None
        now.advice, now.stuck = None, False
    now.running, now.condition = running, condition.name
    if running:
        with suppress(FileNotFoundError):
            now.dashboard = home.dashboard_file.read_text(encoding="utf-8", errors="replace").strip()
    for peer in [] if is_live and condition.name != "silent" and now.phase != "stopping" else now.peers:
        if peer.link != EVICTED:
            peer.link, peer.latency_ms, peer.silent_seconds = THIS_NODE if peer.me else UNKNOWN, None, None
    return now


def last_status(home: Home, *, has_ended: bool = False) -> Status:
    """Return a home's status, however old it is. The health check judges that for itself."""
    now = observe(home, stale_seconds=float("inf"), has_ended=has_ended)
    if isinstance(now, NoStatus):
        raise InputError(now.state)
    return now


def _without_status(home: Home, running: bool) -> NoStatus:
    remembered = home.remembered()
    if remembered.reach.offer_relay and not home.ledger_file.exists():
        peer = home.key().peer_id
        return NoStatus(
            running=running,
            phase="relaying" if running else "stopped",
            state=f"{home.folder} is a relay's home, and a relay is in no swarm",
            peer_id=peer,
            name=short(peer),
            addresses=[*remembered.reach.announce, *remembered.listen],
        )
    if not running:
        raise InputError(
            f"no node has run in {home.folder}; start one with: dgrpo-node start --home {home.folder}"
        )
    state = f"the node in {home.folder} is still starting; its log says what it waits for"
    return NoStatus(running=True, phase="starting", state=state)
