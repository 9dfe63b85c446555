"""Registers the commands, and is the program's entry point."""

import os
import sys

import typer

from dgrpo.node.cli.commands import (
    amend,
    calibrate,
    dashboard,
    doctor,
    evaluate,
    experiment,
    export,
    fork,
    init,
    inspect,
    invite,
    leave,
    relay,
    replay,
    score,
    start,
    status,
    swarm,
)
from dgrpo.node.cli.logs import show_error, show_logs
from dgrpo.node.errors import Halt, InputError

app = typer.Typer(
    help="Post-train a language model with GRPO, among peers who do not trust each other.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    swarm.swarm,
    swarm.lab,
    experiment.experiment,
    init.init,
    start.start,
    invite.invite,
    status.status,
    status.peers,
    inspect.inspect,
    dashboard.dashboard,
    dashboard.report,
    doctor.doctor,
    export.export,
    leave.pause,
    leave.leave,
    amend.stop,
    amend.remove,
    fork.fork,
    relay.relay,
    score.score,
    calibrate.calibrate,
    replay.replay,
):
    app.command()(command)
app.command("set")(amend.set_settings)
app.command("eval")(evaluate.evaluate)


def main() -> None:
    """Run the command in `sys.argv`. An expected failure becomes one line and an exit status."""
    # Keep libraries quiet, and turn off their telemetry.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        show_logs()
        app(prog_name="dgrpo-node")
    except (InputError, Halt, OSError) as error:
        cause = (
            f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        )
        exit_status = getattr(error, "exit_status", 1)
        show_error(cause, exit_status)
        sys.exit(exit_status)
