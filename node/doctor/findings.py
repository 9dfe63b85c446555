"""What a check comes to. The field names are those of the JSON."""

import re
from typing import Any, Literal

from pydantic import BaseModel

from dgrpo.node.errors import Halt, InputError, first_line

Verdict = Literal["ok", "warning", "failure", "skipped"]

# The project's errors end in advice, if they have any: "...; try --device cpu".
_ADVICE = re.compile(
    r"(.*?); ([a-z]+ [^;]*(?:--[a-z]|\b(?:task|model|lora|grpo|sampling)\.[a-z]).*)", re.DOTALL
)


class Example(BaseModel):
    prompt: str
    completion: str
    answer: str
    reward: float | None


class Finding(BaseModel):
    check: str
    verdict: Verdict
    detail: str
    # Every warning and failure has one.
    remedy: str | None = None
    figures: dict[str, Any] = {}
    example: Example | None = None


class Checkup(BaseModel):
    version: Literal[1] = 1
    ok: bool
    checks: list[Finding]


def ok(check: str, detail: str, **figures: Any) -> Finding:
    return Finding(check=check, verdict="ok", detail=detail, figures=figures)


def warning(check: str, detail: str, remedy: str, **figures: Any) -> Finding:
    return Finding(check=check, verdict="warning", detail=detail, remedy=remedy, figures=figures)


def failure(check: str, detail: str, remedy: str, **figures: Any) -> Finding:
    return Finding(check=check, verdict="failure", detail=detail, remedy=remedy, figures=figures)


def skipped(check: str, why: str) -> Finding:
    return Finding(check=check, verdict="skipped", detail=why)


def failure_from(check: str, error: Exception, remedy: str) -> Finding:
    """`remedy` is for an error that gives none of its own."""
    if not isinstance(error, InputError | Halt):
        return failure(check, f"{type(error).__name__}: {first_line(error)}", remedy)
    advised = _ADVICE.fullmatch(str(error))
    return failure(check, advised[1], advised[2]) if advised else failure(check, str(error), remedy)


def amount(size: float) -> str:
    """Of bytes."""
    return f"{size / 1e9:,.1f} GB" if size >= 0.95e9 else f"{max(size / 1e6, 1 if size else 0):.0f} MB"
