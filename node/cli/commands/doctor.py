"""The `doctor` command, which checks whether this machine can run a swarm."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

from typer import Exit, Option

from dgrpo.node.cli import options
from dgrpo.node.cli.commands.dashboard import named_address
from dgrpo.node.cli.logs import show_logs
from dgrpo.node.cli.node_flags import NodeFlags, with_node_flags
from dgrpo.node.cli.views.doctor import conclusion, show_check
from dgrpo.node.cli.views.terminal import print_json
from dgrpo.node.daemon.plan import Plan
from dgrpo.node.doctor.examined_node import ExaminedNode, read_used_home
from dgrpo.node.errors import Halt, InputError
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.store.home import Home
from dgrpo.node.swarm.manifest import MAX_MEMBERS

MAX_GROUPS = 256


@with_node_flags
def doctor(
    flags: NodeFlags,
    groups: Annotated[
        int,
        Option(min=0, max=MAX_GROUPS, metavar="N", help="Groups to sample. 0 fetches and loads no model."),
    ] = 8,
    members: Annotated[
        list[int] | None,
        Option(
            min=1,
            max=MAX_MEMBERS,
            metavar="N",
            help="Estimate a round with this many members. May be repeated.",
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Check this machine and your data before `start`.

    It takes the same flags, looks for something to learn, and estimates the time of a round.
    It uses up no invite, and asks no router.
    """
    show_logs(flags.log_format)
    # A missing file and an unfit attack are failed checks, so they must not stop the plan.
    settings = flags.settings()
    invite, honest = flags.invite(), replace(flags, attack=None)
    dashboard = named_address(flags.dashboard)

    def plan_for(genesis: Genesis | None) -> Plan:
        return honest.plan(invite, genesis, settings)

    node = _examined_node(flags.home, plan_for, names_swarm=bool(flags.swarm_file or flags.preset or invite))
    node = replace(node, attack=flags.attack, dashboard=dashboard)
    from dgrpo.node.doctor.checks import run_checks

    report = run_checks(node, groups, members or (), (lambda _: None) if as_json else show_check)
    if as_json:
        print_json(report)
    else:
        print(conclusion(report))
    raise Exit(0 if report.ok else 1)


def _examined_node(
    home: Home, plan_for: Callable[[Genesis | None], Plan], *, names_swarm: bool
) -> ExaminedNode:
    """Return the node to check. An unreadable home, or one of another swarm, becomes its `home_error`."""
    used_home = None
    try:
        used_home = read_used_home(home)
        genesis = used_home.roster.genesis if used_home else None
        amended = used_home.amended if used_home else {}
        return ExaminedNode(plan_for(genesis), used_home, genesis, amended, home.is_running())
    except (InputError, Halt, OSError) as error:
        if used_home and not names_swarm:
            raise
        home_error = error
    # If the flags were at fault, this fails again.
    return ExaminedNode(plan_for(None), home_error=home_error)
