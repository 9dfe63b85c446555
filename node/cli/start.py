"""`start`: turns flags into a plan, and runs a node on it."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

from typer import Option

from dgrpo.node import plugins
from dgrpo.node.cli import dashboards, exporting, options, reach
from dgrpo.node.cli.following import following, invite_of
from dgrpo.node.cli.inviting import PRIVATE_ADDRESSES, invite_text, is_reachable
from dgrpo.node.cli.terminal import LogFormat, Progress, show_logs, showing_progress
from dgrpo.node.cli.watch import read_status
from dgrpo.node.daemon.news import figures_of
from dgrpo.node.daemon.plan import Plan
from dgrpo.node.paths import user_path
from dgrpo.node.round.measures import RoundSummary, total
from dgrpo.node.store.home import Home, Remembered
from dgrpo.node.store.ledger import open_ledger
from dgrpo.node.store.local import Local, Precision, published
from dgrpo.node.store.manifest_file import resolve_manifest
from dgrpo.node.swarm.genesis import Genesis
from dgrpo.node.swarm.identity import short

log = logging.getLogger(__name__)


def start(
    swarm_file: options.SwarmFile = None,
    preset: options.Preset = None,
    join: Annotated[
        str | None, Option(envvar="DGRPO_INVITE", metavar="INVITE", help="Join the swarm of this invite.")
    ] = None,
    home_folder: options.HomeFolder = options.DEFAULT_HOME,
    listen: reach.Listen = None,
    announce: reach.Announce = None,
    port_map: reach.PortMap = None,
    relays: reach.Relays = None,
    offer_relay: reach.OfferRelay = None,
    attack: options.AttackName = None,
    defenses: options.DefenseNames = None,
    rounds: options.Rounds = None,
    threads: options.Threads = None,
    assignments: options.Assignments = None,
    data: Annotated[
        str | None,
        Option(
            metavar="PATH", help="The rows to train on, as a file or hub name; or a joiner's copy of them."
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="This machine's copy of the model, or its own choice in a heterogeneous swarm.",
        ),
    ] = None,
    device: options.Device = "auto",
    precision: Annotated[
        Precision | None, Option(help="Of the sampler. Below float32, the swarm needs some slack.")
    ] = None,
    engine: options.EngineName = None,
    memory: options.MemoryAssignments = None,
    keep_rounds: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Of the ledger. The default is 5000; 0 keeps all, for `replay`."),
    ] = None,
    keep_snapshots: Annotated[
        int | None, Option(min=2, metavar="N", help="And as many anchors. The default is 2.")
    ] = None,
    judge: options.JudgeAssignments = None,
    evaluate: Annotated[bool, Option(help="Measure on held-out prompts, and keep the best weights.")] = True,
    evaluate_every: exporting.EvaluateEvery = None,
    dashboard: dashboards.Address = None,
    log_format: Annotated[
        LogFormat | None, Option(help="`json` logs one object a line, as DGRPO_LOG_FORMAT=json does.")
    ] = None,
) -> None:
    """Run a node: found a swarm, join one, or resume."""
    show_logs(log_format)
    invite = invite_of(join, swarm_file, preset)
    if attack:
        plugins.require("attack", attack)
    settings = options.flag_settings(assignments, defenses, data=data)

    home = Home(user_path(home_folder).absolute())
    with home.locked():
        genesis = _stored_genesis(home)
        local = Local(
            device=device,
            threads=threads,
            precision=precision,
            engine=engine,
            memory=options.local_memory(memory),
            judge=options.local_judge(judge),
        )
        remembered = home.remembered() if genesis else Remembered()
        plan = Plan(
            home,
            local,
            tuple(listen or ()),
            invite=invite,
            attack=attack,
            rounds=rounds,
            evaluate=evaluate,
            evaluate_every=evaluate_every,
            reach=reach.with_flags(remembered.reach, port_map, announce, relays, offer_relay),
            retention=remembered.retention.with_flags(keep_rounds, keep_snapshots),
        )
        # Or a request to its last run would stop this one.
        home.leave_file.unlink(missing_ok=True)
        if genesis or invite:
            plan = following(plan, genesis, swarm_file, preset, settings, model)
        else:
            manifest = resolve_manifest(
                swarm_file, preset, settings | ({"model.name": model} if model else {})
            )
            founding, local = published(manifest, local)
            plan = replace(plan, founding=founding, local=local)
            plan.require_fit(founding)
        with dashboards.serving(home, dashboard):
            _run(plan)


def _stored_genesis(home: Home) -> Genesis | None:
    with open_ledger(home.ledger_file) as ledger:
        return ledger.genesis()


def _run(plan: Plan) -> None:
    log.info("loading")
    from dgrpo.node.daemon.node import run_node

    with showing_progress(plan.rounds) as progress, suppress(asyncio.CancelledError):
        asyncio.run(run_node(plan, _Operator(plan.home, progress)))


class _Operator:
    def __init__(self, home: Home, progress: Progress) -> None:
        self._home = home
        self._progress = progress

    def ready(self, *, founded: bool) -> None:
        now = read_status(self._home.folder)
        log.info(
            "node %s of swarm %.8s listens on %s", short(now.peer_id), now.swarm_id, ", ".join(now.addresses)
        )
        if founded:
            # On standard output, apart from the log, since it holds a secret.
            print("One more node can join with this line; `dgrpo-node invite` makes more.")
            print(f"dgrpo-node start --join {invite_text(self._home.folder, now)}", flush=True)
            if not is_reachable(now):
                log.info(PRIVATE_ADDRESSES)

    def round_applied(self, summary: RoundSummary) -> None:
        tally = total(summary.senders.values())
        more = f"members {len(summary.senders)}  weights {summary.weights_digest[:8]}"
        for name in ("missing", "rejected", "unscored"):
            more += f"  {name} {getattr(tally, name)}" if getattr(tally, name) else ""
        more += f"  refills {summary.passes - 1}" if summary.passes > 1 else ""
        self._progress.round(summary.round, tally.reward, tally.length, more, **figures_of(summary))
