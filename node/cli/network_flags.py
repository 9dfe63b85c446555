"""The flags that say how peers reach a node or a relay."""

from typing import Annotated

from typer import Option

from dgrpo.node.errors import InputError
from dgrpo.node.net.addresses import is_direct, split_relay
from dgrpo.node.store.local import Reach

Listen = Annotated[
    list[str] | None,
    Option(
        metavar="MULTIADDR",
        help="Such as /ip4/0.0.0.0/tcp/4001. The default is a free port, on IPv4 and IPv6.",
    ),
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
OfferRelay = Annotated[bool | None, Option(help="Relay for this swarm's members that cannot be dialled.")]


def listen_addresses(given: list[str] | None) -> tuple[str, ...]:
    """Return the addresses of `--listen`. A bare host or port is refused before the model is loaded."""
    addresses = tuple(each.strip() for each in given or ())
    if bad := [each for each in addresses if not each.startswith("/")]:
        raise InputError(f"cannot listen on {bad[0]:.100}; --listen looks like /ip4/0.0.0.0/tcp/4001")
    return addresses


def reach_with_flags(
    reach: Reach,
    port_map: bool | None,
    announce: list[str] | None,
    relays: list[str] | None = None,
    offer_relay: bool | None = None,
) -> Reach:
    """Return `reach` with the flags applied. A flag that is left out keeps what the home remembers."""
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
