"""The `start` command, which turns its flags into a plan and runs a node on it."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace

from dgrpo.node import entry_points
from dgrpo.node.cli.commands.dashboard import serving
from dgrpo.node.cli.commands.invite import PRIVATE_ADDRESSES_WARNING, has_public_address, invite_text
from dgrpo.node.cli.commands.status import read_status
from dgrpo.node.cli.heavy_imports import heavy_imports
from dgrpo.node.cli.join_line import join_line_of
from dgrpo.node.cli.logs import show_logs
from dgrpo.node.cli.node_flags import NodeFlags, with_node_flags
from dgrpo.node.cli.views.progress import Progress, showing_progress
from dgrpo.node.config.local import ABSENT_FILES_REMEDY, absent_files, data_source, published
from dgrpo.node.daemon.plan import Plan
from dgrpo.node.errors import InputError
from dgrpo.node.metrics.measures import RoundSummary, figures_of, total
from dgrpo.node.net.addresses import without_pass
from dgrpo.node.store.home import Home
from dgrpo.node.store.recovery import resumable_genesis
from dgrpo.node.swarm.identity import short

log = logging.getLogger(__name__)


@with_node_flags
def start(flags: NodeFlags) -> None:
    """Run a node: found a swarm, join one, or resume."""
    show_logs(flags.log_format)
    invite = flags.invite()
    if flags.attack:
        entry_points.require("attack", flags.attack)
    settings = flags.settings()
    for flag, name in (("--data", flags.data), ("--eval-data", flags.eval_data)):
        # A joiner is told below of all its missing files together.
        if name and not invite:
            data_source(name, flag)
    if "rounds" in settings and flags.rounds is None:
        log.warning(
            "`start` runs until it is stopped; to end after that round, add --rounds %s", settings["rounds"]
        )

    home = flags.home
    with home.locked():
        plan = flags.plan(invite, resumable_genesis(home), settings)
        if plan.founding:
            founding, local = published(plan.founding, plan.local)
            plan = replace(plan, founding=founding, local=local)
            plan.require_fit(founding)
        elif invite and (absent := absent_files(plan.local)):
            raise InputError(f"cannot find {', '.join(absent)}; {ABSENT_FILES_REMEDY}")
        # A request that the last run did not act on must not stop this one.
        home.leave_file.unlink(missing_ok=True)
        home.amendment_file.unlink(missing_ok=True)
        with serving(home, flags.dashboard):
            _run(plan)


def _run(plan: Plan) -> None:
    log.info("loading")
    with heavy_imports():
        from dgrpo.node.daemon.node import run_node

    with showing_progress(plan.rounds) as progress, suppress(asyncio.CancelledError):
        asyncio.run(run_node(plan, _Operator(plan.home, progress)))


class _Operator:
    """Shows the running node's events to the person who started it."""

    def __init__(self, home: Home, progress: Progress) -> None:
        self._home = home
        self._progress = progress

    def ready(self, *, founded: bool) -> None:
        status = read_status(self._home.folder)
        log.info(
            "node %s of swarm %.8s listens on %s",
            short(status.peer_id),
            status.swarm_id,
            ", ".join(map(without_pass, status.addresses)),
        )
        if founded:
            # The invite holds a secret, so it goes to standard output and not into the log.
            print("One more node can join as follows; `dgrpo-node invite` makes more invites.")
            lines = join_line_of(self._home).lines(invite_text(self._home.folder, status))
            print("\n".join(lines), flush=True)
            if not has_public_address(status):
                log.info(PRIVATE_ADDRESSES_WARNING)

    def round_applied(self, summary: RoundSummary) -> None:
        tally = total(summary.senders.values())
        more = f"members {len(summary.senders)}  weights {summary.weights_digest[:8]}"
        for name in ("missing", "rejected", "unscored"):
            more += f"  {name} {getattr(tally, name)}" if getattr(tally, name) else ""
        more += f"  refills {summary.passes - 1}" if summary.passes > 1 else ""
        self._progress.round(summary.round, tally.reward, tally.length, more, **figures_of(summary))
