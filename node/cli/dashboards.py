"""`dashboard` and `report`, and the dashboard that `start` serves."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dgrpo.node.cli.watch import read_status
from dgrpo.node.errors import InputError
from dgrpo.node.store.files import replacing
from dgrpo.node.store.home import Home

if TYPE_CHECKING:
    from dgrpo.node.dashboard.server import Server

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
# The first that is free, since nodes may share a machine. With 0 the system chooses.
DEFAULT_PORTS = (*range(8470, 8490), 0)
_ADDRESS = re.compile(r"(?:http://)?(?:(?:\[([0-9a-f:.]+)\]|([\w.-]*)):)?(\d{1,5})/?", re.ASCII)

Address = Annotated[
    str | None,
    Option(
        "--dashboard",
        envvar="DGRPO_DASHBOARD",
        metavar="HOST:PORT",
        help="Where to serve the dashboard, /metrics and /health, or `off`. "
        f"The default is {LOOPBACK}, on the first free port from {DEFAULT_PORTS[0]}.",
    ),
]


@contextmanager
def serving(home: Home, address: str | None) -> Iterator[None]:
    # A node that was killed leaves it behind.
    home.dashboard_file.unlink(missing_ok=True)
    if _is_off(address):
        yield
        return
    server = _listening(home, address)
    with server.running():
        log.info("the dashboard is at %s", server.url)
        try:
            with replacing(home.dashboard_file, durable=False) as draft:
                draft.write_text(f"{server.url}\n", encoding="utf-8")
            yield
        finally:
            home.dashboard_file.unlink(missing_ok=True)


def dashboard() -> None:
    raise NotImplementedError


def report() -> None:
    raise NotImplementedError


def _is_off(address: str | None) -> bool:
    return (address or "").strip().lower() == "off"


def _host_and_ports(address: str | None) -> tuple[str, Sequence[int]]:
    if not address:
        return LOOPBACK, DEFAULT_PORTS
    match = _ADDRESS.fullmatch(address.strip().lower())
    if not match or int(match[3]) >= 2**16:
        raise InputError(
            f"--dashboard takes HOST:PORT (such as {LOOPBACK}:{DEFAULT_PORTS[0]}), a port up to 65535, "
            f"or `off`, not {address!r:.80}"
        )
    return match[1] or match[2] or LOOPBACK, [int(match[3])]


def _listening(home: Home, address: str | None) -> "Server":
    from dgrpo.node.dashboard.server import Server
    from dgrpo.node.dashboard.site import Site

    host, ports = _host_and_ports(address)
    routes = Site(home, read_status).routes
    for port in ports:
        try:
            server = Server(host, port, routes)
        except OSError as error:
            cause = error.strerror
            continue
        if not server.on_loopback:
            log.warning("the dashboard has no password, and whoever reaches %s can read it", address)
        return server
    raise InputError(f"cannot serve the dashboard on {address or host}: {cause}; choose another --dashboard")
