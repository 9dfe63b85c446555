"""Runs a swarm of real `start` processes on loopback, and reads the result from their homes."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from dgrpo.node.cli.commands.invite import invite_text
from dgrpo.node.cli.commands.status import read_status
from dgrpo.node.cli.logs import LOG_FORMAT_VARIABLE
from dgrpo.node.config.manifest_file import with_full_paths
from dgrpo.node.daemon.status import Status
from dgrpo.node.errors import Halt, InputError
from dgrpo.node.lab.results import (
    ModelResult,
    NodeResult,
    Result,
    Role,
    RoundResult,
    make_result,
    round_result,
)
from dgrpo.node.lab.scenario import Scenario
from dgrpo.node.metrics.measures import RoundSummary
from dgrpo.node.protocol.context import WAITING_TO_JOIN
from dgrpo.node.protocol.membership.genesis import DATA_DIGEST
from dgrpo.node.store.files import replacing
from dgrpo.node.store.home import Home, read_stored
from dgrpo.node.store.ledger import open_ledger
from dgrpo.node.swarm.identity import Key

log = logging.getLogger(__name__)

POLL_EVERY = 0.25
LOOPBACK = "/ip4/127.0.0.1/tcp/0"
ROLES_FILE = "cast.json"
HOME_NAME = "node-{}"


def output_names(nodes: int) -> list[str]:
    """Return the names of the files and homes that a swarm of this size writes beside its manifest."""
    return [ROLES_FILE, *map(HOME_NAME.format, range(nodes))]


@dataclass(frozen=True)
class LocalNode:
    """One node of a local swarm: its home, its role and its flags."""

    home: Home
    role: Role
    model: str
    evaluates: bool
    flags: Sequence[str]

    @property
    def name(self) -> str:
        return self.home.folder.name

    @property
    def log_file(self) -> Path:
        return self.home.folder / "node.log"

    def status(self) -> Status | None:
        return read_stored(self.home.status_file, Status)

    def was_put_out(self) -> bool:
        """Return whether this node is an evicted attacker or was removed, which is not a failed run."""
        return (status := self.status()) is not None and (
            status.peer_id in status.removed or (self.role == "attacker" and status.peer_id in status.evicted)
        )

    def cpu_seconds(self) -> float:
        with open_ledger(self.home.ledger_file) as ledger:
            timings = [RoundSummary.model_validate_json(each).timing for each in ledger.summaries()]
        return round(sum(sum(each.cpu_seconds.values()) for each in timings if each), 3)

    def has_halted(self) -> bool:
        return (status := self.status()) is not None and status.halted_at is not None


class NodeRoles(BaseModel):
    """The attack, and each node's role and model, as stored beside a local swarm's homes."""

    version: Literal[1] = 1
    attack: str | None
    nodes: list[tuple[Role, str]]


class LocalSwarm:
    """A scenario's nodes as processes. Their homes go beside the manifest file, and each gets `flags`."""

    def __init__(
        self, scenario: Scenario, manifest_file: Path, flags: Sequence[str], *, wandb: bool = False
    ) -> None:
        self._manifest_file = manifest_file
        self._manifest = scenario.manifest
        self._nodes: list[LocalNode] = []
        for index, role in enumerate(scenario.roles):
            model = scenario.model_of(index)
            # Members with one model hold the same weights, so one of them evaluates for all.
            evaluates = role == "honest" and all(node.model != model for node in self._nodes)
            own = [f"--attack={scenario.attack}"] if role == "attacker" else []
            own += [f"--model={model}"] if index else []
            own += [] if evaluates else ["--no-evaluate"]
            own += ["--wandb"] if wandb and evaluates else []
            home = Home(manifest_file.with_name(HOME_NAME.format(index)))
            self._nodes.append(LocalNode(home, role, model, evaluates, [*flags, *own]))
        self._roles = NodeRoles(
            attack=scenario.attack if scenario.attackers else None,
            nodes=[(node.role, node.model) for node in self._nodes],
        )
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._log_offsets: dict[str, int] = {}
        self._summaries: list[RoundSummary] = []

    def run(
        self, on_round: Callable[[RoundResult], None], on_states: Callable[[dict[str, str]], None]
    ) -> Result:
        """Train to the last round and return the result. No process outlives this call.

        `on_round` is called after each round, and `on_states` with what each node is doing.
        """
        founder, *joiners = self._nodes
        self._record_roles()
        roles = dict(zip(self._make_keys(), (node.role for node in self._nodes), strict=True))
        with ExitStack() as stack:
            stack.enter_context(_ending_on_sigterm())
            founder.home.status_file.unlink(missing_ok=True)
            stack.enter_context(self._running(founder, ["--swarm", str(self._manifest_file)]))
            while (status := founder.status()) is None:
                self._poll()
            if dashboard := read_status(founder.home.folder).dashboard:
                log.info("watch it at %s", dashboard)
            # The invite goes in the environment, because other users can read a command line.
            invite = invite_text(founder.home.folder, status, uses=max(1, len(joiners)))
            for node in joiners:
                stack.enter_context(self._running(node, self._data_flags(), invite))
            ledger = stack.enter_context(open_ledger(founder.home.ledger_file))
            running = True
            while running:
                running = self._poll()
                on_states(
                    {
                        node.name: status.state if (status := node.status()) else "starting"
                        for node in self._nodes
                    }
                )
                for stored in list(
                    ledger.summaries(after=self._summaries[-1].round if self._summaries else 0)
                ):
                    self._summaries.append(RoundSummary.model_validate_json(stored))
                    on_round(round_result(self._summaries[-1], roles))
            genesis = ledger.genesis()
        assert genesis, "the founder has run"
        return self._result(genesis.manifest.arithmetic, genesis.digests[DATA_DIGEST])

    def _record_roles(self) -> None:
        """Store the roles, or refuse a folder whose earlier run had other ones.

        Resuming a drill without its attacker would pass the poisoned weights off as a clean run.
        """
        path = self._manifest_file.with_name(ROLES_FILE)
        if (kept := read_stored(path, NodeRoles)) not in (None, self._roles):
            raise InputError(
                f"{path.parent} holds a run with other attackers or models; choose another --out"
            )
        if kept is None:
            with replacing(path) as draft:
                draft.write_text(self._roles.model_dump_json(), encoding="utf-8")

    def _make_keys(self) -> list[str]:
        """Give each home a key, and return the peer ids.

        The keys are in the roster's order, so that node i is dealt what `lab` deals its node i.
        """
        peers = []
        fresh = sorted((Key.generate() for _ in self._nodes), key=lambda key: key.peer_id)
        for node, key in zip(self._nodes, fresh, strict=True):
            with node.home.locked():
                peers.append(node.home.ensure_key(key).peer_id)
        return peers

    def _data_flags(self) -> list[str]:
        """Return the flags that give joiners the founder's data files as their own copies."""
        task = with_full_paths(self._manifest).task
        paths = {"task.data": task.data, "task.eval_data": task.eval_data}
        return [f"--set={key}={path}" for key, path in paths.items() if path]

    @contextmanager
    def _running(self, node: LocalNode, flags: Sequence[str], invite: str | None = None) -> Iterator[None]:
        command = [sys.executable, "-P", "-m", "dgrpo.node", "start", "--home", str(node.home.folder)]
        command += [
            "--listen",
            LOOPBACK,
            "--rounds",
            str(self._manifest.rounds),
            "--keep-rounds",
            "0",
            *flags,
            *node.flags,
        ]
        # These would make the nodes join another swarm, share a port, or log in a format not read here.
        withheld = ("DGRPO_INVITE", "DGRPO_DASHBOARD", LOG_FORMAT_VARIABLE)
        environment = {name: value for name, value in os.environ.items() if name not in withheld}
        with node.log_file.open("ab") as log_file:
            self._log_offsets[node.name] = log_file.tell()
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log_file,
                env=environment | ({"DGRPO_INVITE": invite} if invite else {}),
            )
        self._processes[node.name] = process
        try:
            yield
        finally:
            # A node survives this at any moment, and the whole swarm is ending, so none need leave politely.
            process.kill()
            process.wait()

    def _poll(self) -> bool:
        """Log the nodes' new warnings, raise if one has failed, and return whether any is still running."""
        time.sleep(POLL_EVERY)
        codes = {name: process.poll() for name, process in self._processes.items()}
        for node in self._nodes[: len(codes)]:
            lines = self._new_log_lines(node)
            for line in lines:
                _, marker, warning = line.partition(" warning: ")
                if marker:
                    log.warning("%s: %s", node.name, warning)
            if (code := codes[node.name]) and not (node.was_put_out() or node.has_halted()):
                last = node.log_file.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
                cause = last.removeprefix("error: ") if code > 0 else f"ended by signal {-code}"
                raise (InputError if code == 2 else Halt)(f"{node.name}: {cause}")
        if codes[self._nodes[0].name] == 0:
            self._require_nobody_left_behind()
        return None in codes.values()

    def _require_nobody_left_behind(self) -> None:
        for node in self._nodes:
            status = node.status()
            if status is None or (not status.member and status.state.startswith(WAITING_TO_JOIN)):
                raise Halt(f"the swarm finished before {node.name} could join; raise min_members")

    def _new_log_lines(self, node: LocalNode) -> list[str]:
        with node.log_file.open("rb") as file:
            file.seek(self._log_offsets[node.name])
            whole, newline, _ = file.read().rpartition(b"\n")
        self._log_offsets[node.name] += len(whole + newline)
        return whole.decode(errors="replace").splitlines()

    def _result(self, arithmetic: str, data_digest: str) -> Result:
        founder, manifest = self._nodes[0].status(), self._manifest
        halted_at = founder.halted_at if founder else None
        if founder and founder.round == founder.stop_round:
            manifest = manifest.model_copy(update={"rounds": founder.round})
        nodes, models, rounds = [], {}, manifest.rounds if halted_at is None else halted_at
        for node in self._nodes:
            status = node.status()
            if status is None or (status.round != rounds and not node.was_put_out()):
                raise Halt(f"{node.name} stopped at round {status.round if status else 0}, not {rounds}")
            nodes.append(
                NodeResult(
                    peer_id=status.peer_id,
                    role=node.role,
                    model=node.model,
                    round=status.round,
                    weights_digest=status.weights_digest,
                    evicted=status.peer_id in status.evicted,
                    cpu_seconds=node.cpu_seconds(),
                )
            )
            if node.evaluates and not node.was_put_out():
                models[node.model] = ModelResult(before=status.held_out[0], after=status.held_out[rounds])
        return make_result(manifest, arithmetic, data_digest, nodes, models, self._summaries, halted_at)


@contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, since by default it would skip clean-up and leave nodes running."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
