"""`dashboard` and `report`, and the dashboard that `start` serves."""

from contextlib import AbstractContextManager, nullcontext
from typing import Annotated

from typer import Option

from dgrpo.node.store.home import Home

Address = Annotated[str | None, Option("--dashboard", metavar="HOST:PORT", help="Or `off`.")]


def serving(home: Home, address: str | None) -> AbstractContextManager[None]:
    return nullcontext()


def dashboard() -> None:
    raise NotImplementedError


def report() -> None:
    raise NotImplementedError
