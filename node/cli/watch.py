"""`status`, `peers` and `invite`: the commands that read a node's home, whether or not it is running."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from dgrpo.node.cli.options import DEFAULT_HOME, AsJson, HomeFolder
from dgrpo.node.cli.terminal import number, print_table, printable
from dgrpo.node.daemon.status import Status
from dgrpo.node.errors import InputError
from dgrpo.node.net.addresses import is_public
from dgrpo.node.paths import user_path
from dgrpo.node.store.home import Home, read_stored
from dgrpo.node.swarm.identity import PeerId, short
from dgrpo.node.swarm.invites import MAX_ADDRESSES, make_invite

log = logging.getLogger(__name__)

PRIVATE_ADDRESSES = (
    "the invite has only private addresses, so it works only on this network; "
    "to be reached from outside, start with --port-map, --announce or --relay"
)
# With these, an invite is within its limit of characters.
INVITE_ADDRESS_CHARACTERS = 2000


def status(home: HomeFolder = DEFAULT_HOME, as_json: AsJson = False) -> None:
    """Say what a node is doing."""
    now = read_status(home)
    if as_json:
        print(now.model_dump_json(exclude={"peers"}))
        return
    liars = f"up to {now.tolerated_liars} may lie" if now.tolerated_liars else "no liar is tolerated below 4"
    absentees = f"the swarm goes on with up to {now.tolerated_absentees} away, liars included"
    if not now.tolerated_absentees:
        absentees = "the swarm waits if any is away"
    anchors = f"; last anchored in round {now.anchor_round}" if now.anchor_round else ""
    lines = {
        "state": now.state,
        "round": f"{now.round} (reward {number(now.reward)}, length {number(now.length, 1)})",
        "held-out": ", ".join(f"{number(each.reward)} at round {at}" for at, each in now.held_out.items()),
        "members": f"{now.members}; {liars}; {absentees}",
        "drift": "" if now.drift is None else f"{now.drift:.2g}{anchors}",
        "ledger": f"from round {now.first_round}" if now.first_round else "whole",
        "evicted": _evictions(now),
        "weights": now.weights_digest,
        "peer id": now.peer_id,
        "swarm id": now.swarm_id,
        "addresses": ", ".join(now.addresses),
        "refused": _counts(now.refused),
    }
    for name, value in lines.items():
        print(f"{name:<10} {printable(value) or '-'}")


def peers(home: HomeFolder = DEFAULT_HOME, as_json: AsJson = False) -> None:
    """List the swarm's members, as a node sees them."""
    now = read_status(home)
    if as_json:
        print(now.model_dump_json(include={"peers", "round", "running", "evicted"}))
        return
    headings = (
        "peer",
        "link",
        "ms",
        "share",
        "completions",
        "rejected",
        "missing",
        "strikes",
        "reward",
        "length",
        "refused",
    )
    rows = [
        (
            short(peer.peer_id),
            peer.link,
            number(peer.latency_ms, 0),
            peer.share,
            peer.completions,
            peer.rejected,
            peer.missing,
            len(peer.strikes),
            number(peer.reward),
            number(peer.length, 1),
            _counts(peer.refused) or "-",
        )
        for peer in now.peers
    ]
    print_table(headings, rows)
    if now.evicted:
        print(f"Evicted: {printable(_evictions(now))}")


def invite(
    home: HomeFolder = DEFAULT_HOME,
    uses: Annotated[int, Option(min=1, max=2**32 - 1, metavar="N", help="How many keys it admits.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Print an invite, for `start --join`. It holds a secret, so send it privately."""
    now = read_status(home)
    if not now.may_invite:
        raise InputError(
            'this node may not invite: only the founder may, or any member if inviters = "members" '
            "or once the founder has run `dgrpo-node leave`"
        )
    if not now.running and all(peer.me or not peer.addresses for peer in now.peers):
        log.warning("this node is stopped; a joiner waits until it runs again")
    if not is_reachable(now):
        log.warning(PRIVATE_ADDRESSES)
    text = invite_text(home, now, uses)
    addresses = [each for known in _addresses(now).values() for each in known]
    fields = {"invite": text, "swarm_id": now.swarm_id, "addresses": addresses, "uses": uses}
    print(json.dumps(fields) if as_json else text)


def invite_text(folder: Path, now: Status, uses: int = 1) -> str:
    key = Home(user_path(folder)).key()
    invite = make_invite(key, bytes.fromhex(now.swarm_id), now.addresses, uses)
    return replace(invite, addresses=_addresses(now)).encode()


def is_reachable(now: Status) -> bool:
    return any(is_public(each) for known in _addresses(now).values() for each in known)


def _addresses(now: Status) -> dict[PeerId, list[str]]:
    """Several members', so that the invite outlives this node. Public ones get the room first."""
    others = [(peer.peer_id, each) for peer in now.peers if not peer.me for each in peer.addresses[:2]]
    others.sort(key=lambda each: not is_public(each[1]))
    own = [(now.peer_id, each) for each in now.addresses]
    chosen: dict[PeerId, list[str]] = {}
    room = INVITE_ADDRESS_CHARACTERS
    for peer, address in [*own[: MAX_ADDRESSES // 2], *others, *own[MAX_ADDRESSES // 2 :]][:MAX_ADDRESSES]:
        if (room := room - len(address)) >= 0:
            chosen.setdefault(peer, []).append(address)
    return chosen


def read_status(folder: Path) -> Status:
    home = Home(user_path(folder))
    now = read_stored(home.status_file, Status)
    if now is None and home.folder.is_dir() and home.is_running():
        raise InputError(f"the node in {home.folder} is still starting; its log says what it waits for")
    if now is None:
        raise InputError(
            f"no node has run in {home.folder}; start one with: dgrpo-node start --home {folder}"
        )
    running = home.is_running()
    if running != now.running:
        now.state = "starting or stopping" if running else "stopped without warning"
        now.phase = "starting" if running else "stopped"
    now.running = running
    now.phase = now.phase if running else "stopped"
    for peer in [] if running else now.peers:
        peer.link, peer.latency_ms = "this node" if peer.me else "unknown", None
    return now


def _evictions(now: Status) -> str:
    return ", ".join(f"{short(peer)} in round {at}" for peer, at in now.evicted.items())


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in sorted(counts.items()))
