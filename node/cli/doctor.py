"""`doctor`: whether this machine can run a swarm's manifest."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from dgrpo.node.cli import options, reach
from dgrpo.node.cli.following import following, invite_of
from dgrpo.node.cli.terminal import print_json, printable
from dgrpo.node.daemon.plan import Plan
from dgrpo.node.doctor.findings import Checkup, Finding
from dgrpo.node.doctor.subject import Past, Subject, read_past
from dgrpo.node.errors import Halt, InputError
from dgrpo.node.paths import user_path
from dgrpo.node.store.home import Home, Remembered
from dgrpo.node.store.local import Local, Precision
from dgrpo.node.store.manifest_file import resolve_manifest

MAX_GROUPS = 256
# Of each text in an example, on a terminal.
SHOWN_CHARACTERS = 600
_INDENT = " " * 19


def doctor(
    swarm_file: options.SwarmFile = None,
    preset: options.Preset = None,
    join: Annotated[
        str | None,
        Option(envvar="DGRPO_INVITE", metavar="INVITE", help="Check this invite's swarm. It is not used up."),
    ] = None,
    home_folder: options.HomeFolder = options.DEFAULT_HOME,
    assignments: options.Assignments = None,
    defenses: options.DefenseNames = None,
    data: Annotated[str | None, Option(metavar="PATH", help="As for `start`.")] = None,
    model: Annotated[str | None, Option(metavar="PATH", help="As for `start`.")] = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    precision: Annotated[Precision | None, Option(help="Of the sampler.")] = None,
    engine: options.EngineName = None,
    memory: options.MemoryAssignments = None,
    judge: options.JudgeAssignments = None,
    listen: reach.Listen = None,
    announce: reach.Announce = None,
    port_map: Annotated[bool | None, Option(help="As for `start`, but the router is not asked.")] = None,
    relays: reach.Relays = None,
    keep_rounds: Annotated[int | None, Option(min=0, metavar="N", help="As for `start`.")] = None,
    keep_snapshots: Annotated[int | None, Option(min=2, metavar="N", help="As for `start`.")] = None,
    groups: Annotated[
        int,
        Option(min=0, max=MAX_GROUPS, metavar="N", help="Groups to sample. 0 fetches and loads no model."),
    ] = 8,
    as_json: options.AsJson = False,
) -> None:
    """Check this machine and your data before `start`.

    It takes the same flags, and also looks for something to learn.
    """
    settings = options.flag_settings(assignments, defenses) | ({"task.data": data} if data else {})
    local = Local(
        device=device,
        threads=threads,
        precision=precision,
        engine=engine,
        memory=options.local_memory(memory),
        judge=options.local_judge(judge),
    )
    invite = invite_of(join, swarm_file, preset)
    home = Home(user_path(home_folder).absolute())

    def plan_for(past: Past | None) -> Plan:
        remembered = past.remembered if past else Remembered()
        plan = Plan(
            home,
            local,
            tuple(listen or ()),
            invite=invite,
            reach=reach.with_flags(remembered.reach, port_map, announce, relays),
            retention=remembered.retention.with_flags(keep_rounds, keep_snapshots),
        )
        return _for_swarm(plan, past, swarm_file, preset, settings, model)

    subject = _subject(home, plan_for, names_swarm=bool(swarm_file or preset or invite))
    from dgrpo.node.doctor.examination import examine

    checkup = examine(subject, groups, (lambda _: None) if as_json else _show)
    if as_json:
        print_json(checkup)
    else:
        print(_conclusion(checkup))
    raise Exit(0 if checkup.ok else 1)


def _for_swarm(
    plan: Plan,
    past: Past | None,
    swarm_file: Path | None,
    preset: str | None,
    settings: dict[str, Any],
    model: str | None,
) -> Plan:
    genesis = past.roster.genesis if past else None
    if genesis or plan.invite:
        return following(plan, genesis, swarm_file, preset, settings, model)
    named = {"model.name": model} if model else {}
    return replace(plan, founding=resolve_manifest(swarm_file, preset, settings | named))


def _subject(home: Home, plan_for: Callable[[Past | None], Plan], *, names_swarm: bool) -> Subject:
    """A home that cannot be read, or that holds another swarm than the flags name, is one failure."""
    past = None
    try:
        past = read_past(home)
        return Subject(plan_for(past), past, home.is_running())
    except (InputError, Halt, OSError) as error:
        if past and not names_swarm:
            raise
        objection = error
    # If the flags were at fault, this fails again.
    return Subject(plan_for(None), objection=objection)


def _show(finding: Finding) -> None:
    verdict = "FAILURE" if finding.verdict == "failure" else finding.verdict
    print(f"{verdict:<8}{finding.check:<11}{printable(finding.detail)}")
    for name, value in finding.example or ():
        for number, line in enumerate(_shortened(str(value)).split("\n")):
            print(f"{_INDENT}{'' if number else name:<11}| {printable(line)}")
    if finding.remedy:
        print(f"{_INDENT}remedy: {printable(finding.remedy)}")
    sys.stdout.flush()


def _shortened(text: str) -> str:
    """A prompt's question and a completion's answer come last."""
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def _conclusion(checkup: Checkup) -> str:
    def named(verdict: str) -> str:
        return ", ".join(dict.fromkeys(each.check for each in checkup.checks if each.verdict == verdict))

    warnings = f" Warnings: {named('warning')}." if named("warning") else ""
    return ("\nNo check failed." if checkup.ok else f"\nFailed: {named('failure')}.") + warnings
