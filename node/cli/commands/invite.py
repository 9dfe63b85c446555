"""The `invite` command, and the choice of addresses for an invite."""

import json
import logging
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from dgrpo.node.cli.commands.status import read_status
from dgrpo.node.cli.join_line import join_line_of
from dgrpo.node.cli.options import DEFAULT_HOME, AsJson, HomeFolder
from dgrpo.node.daemon.status import Status
from dgrpo.node.errors import InputError
from dgrpo.node.net.addresses import is_public, is_widely_reachable
from dgrpo.node.paths import user_path
from dgrpo.node.protocol.membership.invites import MAX_ADDRESSES, make_invite
from dgrpo.node.protocol.sync.trust import Trust
from dgrpo.node.store.files import replacing
from dgrpo.node.store.home import Home
from dgrpo.node.swarm.identity import PeerId

log = logging.getLogger(__name__)


PRIVATE_ADDRESSES_WARNING = (
    "the invite has only private addresses, or IPv6 ones, which routers often block, so it may work only "
    "on this network; "
    "to be reached from outside, start with --port-map, --announce or --relay"
)
# The addresses may be this long in total, which keeps an invite within its limit.
INVITE_ADDRESS_CHARACTERS = 2000


def invite(
    home: HomeFolder = DEFAULT_HOME,
    uses: Annotated[int, Option(min=1, max=2**32 - 1, metavar="N", help="How many keys it admits.")] = 1,
    line: Annotated[
        bool | None,
        Option(
            help="Print the files to copy and the command that joins, not the invite alone. "
            "That is the default at a terminal."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print an invite, with all that a friend needs to join. It holds a secret, so send it privately."""
    status = read_status(home)
    if not status.may_invite:
        raise InputError(
            'this node may not invite: only the founder may, or any member if inviters = "members" '
            "or once the founder has run `dgrpo-node leave`"
        )
    if not status.running and all(peer.me or not peer.addresses for peer in status.peers):
        log.warning("this node is stopped; a joiner waits until it runs again")
    if not has_public_address(status):
        log.warning(PRIVATE_ADDRESSES_WARNING)
    text = invite_text(home, status, uses)
    addresses = [each for known in _addresses(status).values() for each in known]
    fields = {"invite": text, "swarm_id": status.swarm_id, "addresses": addresses, "uses": uses}
    join = join_line_of(Home(user_path(home)))
    if as_json:
        needs = {"command": join.command(text), "files": list(map(asdict, join.files)), "notes": join.notes}
        print(json.dumps(fields | needs))
    elif sys.stdout.isatty() if line is None else line:
        print("\n".join(join.lines(text)))
    else:
        print(text)
        if join.flags or join.notes:
            # Without the secret, since a script's standard error often goes to a log.
            log.info("a joiner needs more than the invite; `invite --line` prints this with the invite in it")
            for each in join.lines("INVITE"):
                log.info("%s", each)


def invite_text(folder: Path, status: Status, uses: int = 1) -> str:
    """Return a new invite, signed by the node whose home is `folder`, that admits `uses` keys."""
    home = Home(user_path(folder))
    invite = make_invite(home.key(), bytes.fromhex(status.swarm_id), status.addresses, uses)
    voters = tuple(peer.peer_id for peer in status.peers if peer.votes)
    trust = Trust(status.round, voters, bytes.fromhex(status.trust_digest or ""), status.trust_round or 0)
    if status.trust_round:
        with replacing(home.invited_file) as draft:
            draft.write_text(str(status.trust_round), encoding="utf-8")
    return replace(invite, addresses=_addresses(status), trust=trust).encode()


def has_public_address(status: Status) -> bool:
    """Return whether an invite from this node would hold a public address that needs no IPv6."""
    return any(is_widely_reachable(each) for known in _addresses(status).values() for each in known)


def _addresses(status: Status) -> dict[PeerId, list[str]]:
    """Return the addresses for an invite, by member.

    Other members are included, so that the invite works while this node is away. Of their addresses, the
    public ones are taken first.
    """
    others = [(peer.peer_id, each) for peer in status.peers if not peer.me for each in peer.addresses[:2]]
    others.sort(key=lambda each: not is_public(each[1]))
    own = [(status.peer_id, each) for each in status.addresses]
    chosen: dict[PeerId, list[str]] = {}
    room = INVITE_ADDRESS_CHARACTERS
    for peer, address in [*own[: MAX_ADDRESSES // 2], *others, *own[MAX_ADDRESSES // 2 :]][:MAX_ADDRESSES]:
        if (room := room - len(address)) >= 0:
            chosen.setdefault(peer, []).append(address)
    return chosen
