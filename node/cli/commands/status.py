"""The `status` and `peers` commands, which read a home whether or not its node is running."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from rich.console import Group
from typer import Exit, Option

from dgrpo.node.cli.options import DEFAULT_HOME, AsJson, HomeFolder
from dgrpo.node.cli.views.status import peers_view, status_view
from dgrpo.node.cli.views.terminal import keep_showing, print_json, print_view
from dgrpo.node.daemon.observing import NoStatus, last_status, observe
from dgrpo.node.daemon.status import Status
from dgrpo.node.errors import InputError
from dgrpo.node.paths import user_path
from dgrpo.node.store.home import Home

Watch = Annotated[bool, Option("--watch", help="Keep showing it, until Ctrl-C.")]
Every = Annotated[int, Option(min=1, max=86_400, metavar="SECONDS", help="How often --watch looks.")]

_LISTS = {"peers", "evicted_peers", "former_peers"}


def status(
    home: HomeFolder = DEFAULT_HOME, watch: Watch = False, every: Every = 1, as_json: AsJson = False
) -> None:
    """Say whether a node is training, catching up or waiting."""
    fields = {*Status.model_fields, *Status.model_computed_fields} - _LISTS
    _show(home, status_view, fields if as_json else None, every if watch else None)


def peers(
    home: HomeFolder = DEFAULT_HOME, watch: Watch = False, every: Every = 1, as_json: AsJson = False
) -> None:
    """List the members, with their accepted and rejected shares."""
    fields = {*_LISTS, "round", "running", "phase", "condition", "evicted", "removed", "work"}
    _show(home, peers_view, fields if as_json else None, every if watch else None)


def _show(
    folder: Path, view: Callable[[Status | NoStatus], Group], json_fields: set[str] | None, every: int | None
) -> None:
    """Print the view, or else `json_fields` as JSON. Repeat every `every` seconds, if that is given."""
    home = Home(user_path(folder))
    if every is None:
        observed = observe(home)
        if json_fields:
            print_json(observed, include=json_fields)
        else:
            print_view(view(observed))
        if isinstance(observed, NoStatus) and observed.phase == "starting":
            # Scripts poll until this succeeds and then read the round or invite, which needs a status.
            raise Exit(InputError.exit_status)
        return
    with suppress(KeyboardInterrupt):
        while json_fields:
            print_json(observe(home), include=json_fields)
            time.sleep(every)
        keep_showing(lambda: view(observe(home)), every)


def read_status(folder: Path) -> Status:
    """Return the last status that the node in this folder wrote, or raise InputError if it has none."""
    return last_status(Home(user_path(folder)))
