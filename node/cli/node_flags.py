"""Declares the flags that `start` and `doctor` share, and turns them into a node's plan."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from inspect import Signature, signature
from typing import Annotated, Any

from typer import Option

from dgrpo.node.cli import network_flags, options
from dgrpo.node.cli.commands.dashboard import DashboardAddress
from dgrpo.node.cli.existing_swarm import invite_of, plan_for_existing_swarm
from dgrpo.node.cli.logs import LogFormat
from dgrpo.node.config.local import Local
from dgrpo.node.config.manifest_file import resolve_manifest
from dgrpo.node.daemon.plan import Plan
from dgrpo.node.errors import InputError
from dgrpo.node.metrics.sinks.wandb_run import require_wandb
from dgrpo.node.paths import user_path
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.protocol.membership.invites import Invite
from dgrpo.node.store.home import Home, Remembered
from dgrpo.node.store.local import Precision
from dgrpo.node.tasks.reward_files import reward_files

EvaluateEvery = Annotated[
    int | None,
    Option(
        min=0,
        metavar="N",
        help="Rounds between held-out measurements; 0 is only the first and last. The default "
        "adds at most a tenth to the swarm's completions.",
    ),
]


@dataclass(frozen=True)
class NodeFlags:
    """The flags of `start`, one field each."""

    swarm_file: options.SwarmFile = None
    preset: options.Preset = None
    join: Annotated[
        str | None, Option(envvar="DGRPO_INVITE", metavar="INVITE", help="Join the swarm of this invite.")
    ] = None
    trust: Annotated[
        str | None,
        Option(
            metavar="DIGEST",
            help="Skip ahead to the state with this digest, which a member's `status` shows.",
        ),
    ] = None
    home_folder: options.HomeFolder = options.DEFAULT_HOME
    listen: network_flags.Listen = None
    announce: network_flags.Announce = None
    port_map: network_flags.PortMap = None
    relays: network_flags.Relays = None
    offer_relay: network_flags.OfferRelay = None
    attack: options.AttackName = None
    defenses: options.DefenseNames = None
    rounds: options.Rounds = None
    threads: options.Threads = None
    assignments: options.Assignments = None
    data: Annotated[
        str | None,
        Option(
            metavar="PATH", help="The rows to train on, as a file or hub name; or a joiner's copy of them."
        ),
    ] = None
    eval_data: Annotated[
        str | None, Option(metavar="PATH", help="The held-out rows, named like --data; or a joiner's copy.")
    ] = None
    rewards: options.Rewards = None
    model: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="This machine's copy of the model, or its own choice in a heterogeneous swarm.",
        ),
    ] = None
    device: options.Device = "auto"
    precision: Annotated[
        Precision | None,
        Option(help="Of vLLM's drafts, or of a native swarm's sampler, which then needs some slack."),
    ] = None
    engine: options.EngineName = None
    memory: options.MemoryAssignments = None
    keep_rounds: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Of the ledger. The default is 5000; 0 keeps all, for `replay`."),
    ] = None
    keep_snapshots: Annotated[
        int | None, Option(min=2, metavar="N", help="And as many anchors. The default is 2.")
    ] = None
    judge: options.JudgeAssignments = None
    evaluate: Annotated[bool, Option(help="Measure on held-out prompts, and keep the best weights.")] = True
    evaluate_every: EvaluateEvery = None
    tensorboard: options.TensorBoard = True
    wandb: options.Wandb = False
    dashboard: DashboardAddress = None
    log_format: Annotated[
        LogFormat | None, Option(help="`json` logs one object a line, as DGRPO_LOG_FORMAT=json does.")
    ] = None

    @property
    def home(self) -> Home:
        return Home(user_path(self.home_folder).absolute())

    def invite(self) -> Invite | None:
        return invite_of(self.join, self.swarm_file, self.preset)

    def settings(self) -> dict[str, Any]:
        """Return the manifest keys that the flags give. The files that they name need not exist."""
        files = {"task.data": self.data, "task.eval_data": self.eval_data}
        return options.flag_settings(self.assignments, self.defenses) | {
            key: name for key, name in files.items() if name
        }

    def plan(self, invite: Invite | None, genesis: Genesis | None, settings: dict[str, Any]) -> Plan:
        """Return the plan for founding, joining or resuming. `genesis` is the home's, if it has one.

        A founding manifest in the plan still holds the user's paths.
        """
        if self.wandb:
            require_wandb()
        remembered = self.home.remembered() if genesis else Remembered()
        local = Local(
            rewards=reward_files(self.rewards),
            device=self.device,
            threads=self.threads,
            precision=self.precision,
            engine=self.engine,
            memory=options.local_memory(self.memory),
            judge=options.local_judge(self.judge),
        )
        plan = Plan(
            self.home,
            local,
            network_flags.listen_addresses(self.listen),
            invite=invite,
            trusted_digest=_digest(self.trust) if self.trust else b"",
            attack=self.attack,
            rounds=self.rounds,
            evaluate=self.evaluate,
            evaluate_every=self.evaluate_every,
            tensorboard=self.tensorboard,
            wandb=self.wandb,
            reach=network_flags.reach_with_flags(
                remembered.reach, self.port_map, self.announce, self.relays, self.offer_relay
            ),
            retention=remembered.retention.with_flags(self.keep_rounds, self.keep_snapshots),
        )
        if genesis or invite:
            return plan_for_existing_swarm(plan, genesis, self.swarm_file, self.preset, settings, self.model)
        named: dict[str, Any] = {"model.name": self.model} if self.model else {}
        # A schedule of learning rates spans the founder's rounds.
        named |= {} if self.rounds is None else {"rounds": self.rounds}
        founding = resolve_manifest(self.swarm_file, self.preset, settings | named, rewards=local.rewards)
        return replace(plan, founding=founding)


def _digest(typed: str) -> bytes:
    digits = "".join(typed.split()).strip("'\"`")
    if not re.fullmatch(r"[0-9a-fA-F]{64}", digits):
        raise InputError("--trust takes the 64 hexadecimal digits that `dgrpo-node status` shows as `trust`")
    return bytes.fromhex(digits)


def with_node_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command every field of `NodeFlags` as a flag, and pass them together as its first argument."""
    shared = signature(NodeFlags).parameters
    _, *own = signature(command).parameters.values()

    @wraps(command)
    def spread(**given: Any) -> None:
        flags = NodeFlags(**{name: given.pop(name) for name in shared})
        command(flags, **given)

    vars(spread)["__signature__"] = Signature([*shared.values(), *own])
    return spread
