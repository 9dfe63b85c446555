"""`export` and `eval`: taking a model home, and scoring it."""

from typing import Annotated

from typer import Option

EvaluateEvery = Annotated[
    int | None, Option(min=0, metavar="N", help="Rounds between held-out measurements.")
]


def export() -> None:
    raise NotImplementedError


def evaluate() -> None:
    raise NotImplementedError
