"""A node as seen from outside: its last status, set right by whether it still runs."""

import time
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from dgrpo.node.daemon.status import EVICTED, THIS_NODE, UNKNOWN, Status
from dgrpo.node.errors import InputError
from dgrpo.node.store.home import Home, read_stored
from dgrpo.node.swarm.identity import PeerId, short

# A running node writes its status twice a second, whatever it computes or waits for.
STALE_SECONDS = 30.0
KILLED = "stopped without warning"


class NoStatus(BaseModel):
    """What can be said of a home that has no status: a relay's, or a node's that has yet to write one."""

    running: bool
    phase: Literal["starting", "relaying", "stopped"]
    state: str
    # Of a relay.
    peer_id: PeerId | None = None
    name: str | None = None
    addresses: list[str] = []


def observe(home: Home, stale_seconds: float = STALE_SECONDS) -> Status | NoStatus:
    """Return a home's status, corrected for a node that has been killed or has fallen silent."""
    now, running = read_stored(home.status_file, Status, "`start` writes it again"), home.is_running()
    if now is None:
        return _without_status(home, running)
    if not running and now.phase == "stopping":
        now.phase, now.state = "stopped", f"stopped before it had measured round {now.round}"
    elif not running:
        now.phase, now.state = "stopped", KILLED if now.running else now.state
    elif not now.running:
        now.phase, now.state = "starting", "starting or stopping"
    elif (silence := time.time() - home.status_file.stat().st_mtime) > stale_seconds:
        now.phase = "starting"
        now.state = (
            f"no word for {silence:.0f} s; it is loading again after a crash, is suspended, "
            "or is frozen, in which case it will end and log where"
        )
    if now.phase in ("starting", "stopped"):
        now.waiting_for, now.waited_seconds, now.swarm_round = [], None, None
        now.advice, now.stuck = None, False
    now.running = running
    if running:
        with suppress(FileNotFoundError):
            now.dashboard = home.dashboard_file.read_text(encoding="utf-8", errors="replace").strip()
    for peer in [] if running else now.peers:
        if peer.link != EVICTED:
            peer.link, peer.latency_ms = THIS_NODE if peer.me else UNKNOWN, None
    return now


def last_status(home: Home) -> Status:
    """Return a home's status, however old it is. The health check judges that for itself."""
    now = observe(home, stale_seconds=float("inf"))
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
