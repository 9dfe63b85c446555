"""Getting through home routers: the flags for it, and the `relay` command."""

import asyncio
import logging
import signal
from pathlib import Path
from typing import Annotated

from typer import Option

from dgrpo.node.errors import InputError
from dgrpo.node.net.addresses import is_direct, is_public, split_relay
from dgrpo.node.paths import user_path
from dgrpo.node.store.home import Home
from dgrpo.node.store.local import Reach
from dgrpo.node.swarm.identity import Key

log = logging.getLogger(__name__)

Listen = Annotated[
    list[str] | None,
    Option(metavar="MULTIADDR", help="Such as /ip4/0.0.0.0/tcp/4001. The default is a free port."),
]
PortMap = Annotated[bool | None, Option(help="Ask the router to forward the port, by UPnP or NAT-PMP.")]
Announce = Annotated[
    list[str] | None,
    Option(
        metavar="MULTIADDR", help="Where peers can reach this machine, such as a forwarded port; or `none`."
    ),
]
Relays = Annotated[
    list[str] | None,
    Option("--relay", metavar="MULTIADDR", help="Be reachable through this `dgrpo-node relay`; or `none`."),
]
OfferRelay = Annotated[bool | None, Option(help="Relay for the members that cannot be dialled.")]


def with_flags(
    reach: Reach,
    port_map: bool | None,
    announce: list[str] | None,
    relays: list[str] | None = None,
    offer_relay: bool | None = None,
) -> Reach:
    """A flag that is left out keeps what the home remembers."""
    announced, named = (
        None if given is None else tuple(each.strip() for each in given if each != "none")
        for given in (announce, relays)
    )
    for address in announced or ():
        if not is_direct(address):
            raise InputError(f"--announce {address!r:.100} should look like /ip4/203.0.113.7/tcp/4001")
    for address in named or ():
        try:
            split_relay(address)
        except ValueError as error:
            raise InputError(f"--relay {address!r:.100}: {error}") from None
    given = {"port_map": port_map, "announce": announced, "relays": named, "offer_relay": offer_relay}
    return reach.model_copy(update={key: value for key, value in given.items() if value is not None})


def relay(
    home_folder: Annotated[Path, Option("--home", metavar="DIR", help="For its key.")] = Path(
        "~/.dgrpo-relay"
    ),
    listen: Listen = None,
    announce: Announce = None,
    port_map: PortMap = None,
) -> None:
    """Pass on calls for nodes that cannot be dialled. It needs no model, and cannot read what it carries."""
    home = Home(user_path(home_folder).absolute())
    with home.locked():
        if home.ledger_file.exists():
            raise InputError(f"{home.folder} is a node's home; start that node with --offer-relay instead")
        reach = with_flags(home.remembered().reach, port_map, announce, offer_relay=True)
        asyncio.run(_relay(home, listen or home.remembered().listen, reach))


async def _relay(home: Home, listen: list[str], reach: Reach) -> None:
    from dgrpo.node.daemon.plan import DEFAULT_LISTEN
    from dgrpo.node.daemon.waiting import alongside
    from dgrpo.node.net.libp2p import open_host

    key, stopped = home.ensure_key(Key.generate()), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with (
        open_host(home.key_file, listen or DEFAULT_LISTEN, lambda *_: None, reach) as host,
        alongside(host.watch()),
    ):
        home.remember(listen=host.listen, reach=reach)
        addresses = await host.addresses()
        if not any(map(is_public, addresses)):
            log.warning("this relay has only private addresses; if its port is forwarded, add --announce")
        print("Start nodes with whichever of these they can reach:")
        for address in addresses:
            print(f"  --relay {address}/p2p/{key.peer_id}", flush=True)
        await stopped.wait()
