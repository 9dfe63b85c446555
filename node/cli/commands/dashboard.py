"""The `dashboard` and `report` commands, and the dashboard that `start` serves."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dgrpo.node.cli.commands.status import read_status
from dgrpo.node.cli.options import DEFAULT_HOME, HomeFolder
from dgrpo.node.dashboard.address import DEFAULT_PORTS, LOOPBACK, is_off, parse_address
from dgrpo.node.errors import InputError
from dgrpo.node.paths import user_path
from dgrpo.node.store.files import replacing
from dgrpo.node.store.home import Home

if TYPE_CHECKING:
    from dgrpo.node.dashboard.server import Server
    from dgrpo.node.dashboard.site import Site

log = logging.getLogger(__name__)

_DEFAULT_HELP = f"The default is {LOOPBACK}, on the first free port from {DEFAULT_PORTS[0]}."

DashboardAddress = Annotated[
    str | None,
    Option(
        "--dashboard",
        envvar="DGRPO_DASHBOARD",
        metavar="HOST:PORT",
        help=f"Where to serve the dashboard, /metrics and /health, or `off`. {_DEFAULT_HELP}",
    ),
]


@contextmanager
def serving(home: Home, address: str | None) -> Iterator[None]:
    """Serve a starting node's dashboard until the block ends, and keep its URL in the home meanwhile."""
    # A node that was killed leaves its URL behind.
    home.dashboard_file.unlink(missing_ok=True)
    if is_off(address):
        yield
        return
    from dgrpo.node.dashboard.site import Site

    site = Site(home)
    server = _bind_server(home, site, address, keeps_token=True)
    with server.running():
        if server.on_loopback:
            log.info("the dashboard is at %s", server.url)
        else:
            log.info("the dashboard is at %s, and needs the token in %s", server.url, home.token_file)
            # The token is a secret, so it goes to standard output and not into the log.
            print(f"Open the dashboard at {server.link}", flush=True)
        try:
            with replacing(home.dashboard_file, durable=False) as draft:
                draft.write_text(f"{server.url}\n", encoding="utf-8")
            yield
        finally:
            home.dashboard_file.unlink(missing_ok=True)
            site.announce_end()


def dashboard(
    home_folder: HomeFolder = DEFAULT_HOME,
    address: Annotated[
        str | None, Option("--address", "--dashboard", metavar="HOST:PORT", help=_DEFAULT_HELP)
    ] = None,
) -> None:
    """Serve the dashboard of a running or stopped node."""
    from dgrpo.node.dashboard.site import Site, awaits_first_status

    home = Home(user_path(home_folder))
    if not awaits_first_status(home):
        # This raises a helpful error if no node has run here.
        read_status(home_folder)
    server = _bind_server(home, Site(home), address)
    with suppress(KeyboardInterrupt), server.running():
        print(f"The dashboard is at {server.link} until you press Ctrl-C.", flush=True)
        Event().wait()


def report(
    file: Annotated[Path, Argument(help="The file to write.")] = Path("report.html"),
    home_folder: HomeFolder = DEFAULT_HOME,
) -> None:
    """Write a node's dashboard as one HTML file."""
    from dgrpo.node.dashboard.page import report_marker
    from dgrpo.node.dashboard.site import Site

    status, file = read_status(home_folder), user_path(file)
    if file.is_dir():
        raise InputError(f"{file} is a folder; name a file, such as {file / 'report.html'}")
    if not file.parent.is_dir():
        raise InputError(f"cannot write {file}: there is no folder {file.parent}")
    if file.is_file():
        with file.open("rb") as earlier:
            if (start := earlier.read(512)) and report_marker(status.peer_id).encode() not in start:
                raise InputError(f"{file} exists, and is not a report of this node; choose another name")
    file.write_text(Site(Home(user_path(home_folder))).report(), encoding="utf-8")
    print(f"Wrote {file}, up to round {status.round}. It opens in a browser, with no network.")


def named_address(address: str | None) -> tuple[str, int] | None:
    """Return the host and port that `--dashboard` names, or None if it is left out or `off`."""
    if not address or is_off(address):
        return None
    host, (port,) = parse_address(address)
    return host, port


def _bind_server(home: Home, site: "Site", address: str | None, *, keeps_token: bool = False) -> "Server":
    """Return a server on the first of the address's ports that is free."""
    from dgrpo.node.dashboard.server import Server
    from dgrpo.node.dashboard.token import dashboard_token

    host, ports = parse_address(address)
    for port in ports:
        try:
            return Server(host, port, site.routes, lambda: dashboard_token(home, keep=keeps_token))
        except OSError as error:
            cause = error.strerror
    raise InputError(f"cannot serve the dashboard on {address or host}: {cause}; choose another --dashboard")
