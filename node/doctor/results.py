"""Defines the results of checks. The field names are those of `doctor --json`."""

import re
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel

from dgrpo.node.errors import Halt, InputError, first_line

Verdict = Literal["ok", "warning", "failure", "skipped"]

# The project's errors end in advice, if they have any: "...; try --device cpu".
_ADVICE = re.compile(
    r"(.*?); ([a-z]+ [^;]*(?:--[a-z]|\b(?:task|model|lora|grpo|sampling)\.[a-z]).*)", re.DOTALL
)
# Advice that only a founder can follow: to change a setting, or to found the swarm otherwise.
_FOR_A_FOUNDER = re.compile(r"--set|\b(?:task|model|lora|grpo|sampling|judge)\.[a-z]|^found\b")


class Example(BaseModel):
    prompt: str
    completion: str
    answer: str
    reward: float | None


class SwarmEstimate(BaseModel):
    """A round among some members that are all like this machine."""

    members: int
    replicas: int
    round_seconds: float
    phases: dict[str, float]
    speedup: float
    bytes_received: int
    # The least batch, from the manifest's on, that uses these members well. None if none beats one alone.
    suggested_prompts: int | None
    suggested_speedup: float | None


class CheckResult(BaseModel):
    check: str
    verdict: Verdict
    detail: str
    # Every warning and failure has one.
    remedy: str | None = None
    figures: dict[str, Any] = {}
    example: Example | None = None


class DoctorReport(BaseModel):
    version: Literal[1] = 1
    ok: bool
    checks: list[CheckResult]


# A check that returns some other value reports its results through this.
Record = Callable[[CheckResult], None]


def ok(check: str, detail: str, **figures: Any) -> CheckResult:
    return CheckResult(check=check, verdict="ok", detail=detail, figures=figures)


def warning(check: str, detail: str, remedy: str, **figures: Any) -> CheckResult:
    return CheckResult(check=check, verdict="warning", detail=detail, remedy=remedy, figures=figures)


def failure(check: str, detail: str, remedy: str, **figures: Any) -> CheckResult:
    return CheckResult(check=check, verdict="failure", detail=detail, remedy=remedy, figures=figures)


def skipped(check: str, why: str) -> CheckResult:
    return CheckResult(check=check, verdict="skipped", detail=why)


def failure_from(check: str, error: Exception, remedy: str, *, founded: bool = False) -> CheckResult:
    """Return an exception as a failure, with the advice in its message or else with `remedy`.

    Once the swarm is `founded`, advice to change its settings is of no use.
    """
    if not isinstance(error, InputError | Halt):
        return failure(check, f"{type(error).__name__}: {first_line(error)}", remedy)
    if not (advised := _ADVICE.fullmatch(str(error))):
        return failure(check, str(error), remedy)
    return failure(check, advised[1], remedy if founded and _FOR_A_FOUNDER.search(advised[2]) else advised[2])


def format_bytes(size: float) -> str:
    if 0 < size < 0.95e6:
        return f"{max(size / 1e3, 1):.0f} kB"
    return f"{size / 1e9:,.1f} GB" if size >= 0.95e9 else f"{size / 1e6:.0f} MB"
