"""`status`, `peers` and `invite`: the commands that read a node's home, whether or not it is running."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from rich.console import Group
from typer import Exit, Option

from dgrpo.node.cli.options import DEFAULT_HOME, AsJson, HomeFolder
from dgrpo.node.cli.status_views import peers_view, status_view
from dgrpo.node.cli.terminal import keep_showing, print_json, print_view
from dgrpo.node.daemon.observing import NoStatus, observe
from dgrpo.node.daemon.status import Status
from dgrpo.node.errors import InputError
from dgrpo.node.net.addresses import is_public
from dgrpo.node.paths import user_path
from dgrpo.node.store.home import Home
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.invites import MAX_ADDRESSES, make_invite

log = logging.getLogger(__name__)

PRIVATE_ADDRESSES = (
    "the invite has only private addresses, so it works only on this network; "
    "to be reached from outside, start with --port-map, --announce or --relay"
)
# With these, an invite is within its limit of characters.
INVITE_ADDRESS_CHARACTERS = 2000

Watch = Annotated[bool, Option("--watch", help="Keep showing it, until Ctrl-C.")]
Every = Annotated[int, Option(min=1, max=86_400, metavar="SECONDS", help="How often --watch looks.")]


def status(
    home: HomeFolder = DEFAULT_HOME, watch: Watch = False, every: Every = 1, as_json: AsJson = False
) -> None:
    """Say whether a node is training, catching up or waiting, and for whom."""
    fields = {*Status.model_fields, "name"} - {"peers", "evicted_peers"}
    _show(home, status_view, fields if as_json else None, every if watch else None)


def peers(
    home: HomeFolder = DEFAULT_HOME, watch: Watch = False, every: Every = 1, as_json: AsJson = False
) -> None:
    """List the swarm's members, with their accepted and rejected shares, as a node sees them."""
    fields = {"peers", "evicted_peers", "round", "running", "phase", "evicted"}
    _show(home, peers_view, fields if as_json else None, every if watch else None)


def _show(
    folder: Path, view: Callable[[Status | NoStatus], Group], json_fields: set[str] | None, every: int | None
) -> None:
    home = Home(user_path(folder))
    if every is None:
        now = observe(home)
        if json_fields:
            print_json(now, include=json_fields)
        else:
            print_view(view(now))
        if isinstance(now, NoStatus) and now.phase == "starting":
            # A script that polls until this succeeds goes on to use the round, or to invite.
            raise Exit(InputError.exit_status)
        return
    with suppress(KeyboardInterrupt):
        while json_fields:
            print_json(observe(home), include=json_fields)
            time.sleep(every)
        keep_showing(lambda: view(observe(home)), every)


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
    """However old it is: the health check judges that for itself."""
    now = observe(Home(user_path(folder)), stale_seconds=float("inf"))
    if isinstance(now, NoStatus):
        raise InputError(now.state)
    return now
