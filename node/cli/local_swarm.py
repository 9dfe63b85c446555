"""Runs real `start` processes on loopback, and reads the result out of their homes."""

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

from dgrpo.node.cli.watch import invite_text
from dgrpo.node.daemon.status import Status
from dgrpo.node.errors import Halt, InputError
from dgrpo.node.lab.results import NodeResult, Result, Role, RoundResult, rejected_fractions, round_result
from dgrpo.node.round.measures import RoundSummary
from dgrpo.node.store.home import Home, read_stored
from dgrpo.node.store.ledger import open_ledger
from dgrpo.node.swarm.genesis import DATA_DIGEST
from dgrpo.node.swarm.identity import Key
from dgrpo.node.swarm.manifest import Manifest

log = logging.getLogger(__name__)

POLL_EVERY = 0.25
LOOPBACK = "/ip4/127.0.0.1/tcp/0"


@dataclass(frozen=True)
class LocalNode:
    home: Home
    role: Role
    # Those that only this node gets.
    flags: Sequence[str]

    @property
    def name(self) -> str:
        return self.home.folder.name

    @property
    def log_file(self) -> Path:
        return self.home.folder / "node.log"

    def status(self) -> Status | None:
        return read_stored(self.home.status_file, Status)


class LocalSwarm:
    def __init__(self, manifest_file: Path, manifest: Manifest, nodes: Sequence[LocalNode]) -> None:
        self._manifest_file = manifest_file
        self._manifest = manifest
        self._nodes = nodes
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._log_read: dict[str, int] = {}
        self._summaries: list[RoundSummary] = []

    def run(
        self, on_round: Callable[[RoundResult], None], on_states: Callable[[dict[str, str]], None]
    ) -> Result:
        founder, *joiners = self._nodes
        roles = dict(zip(self._make_keys(), (node.role for node in self._nodes), strict=True))
        with ExitStack() as stack:
            stack.enter_context(_ending_on_sigterm())
            founder.home.status_file.unlink(missing_ok=True)
            stack.enter_context(self._running(founder, ["--swarm", str(self._manifest_file)]))
            while (status := founder.status()) is None:
                self._poll()
            # In the environment, where other users cannot read its secret.
            invite = invite_text(founder.home.folder, status, uses=max(1, len(joiners)))
            for node in joiners:
                stack.enter_context(self._running(node, ["--no-evaluate", *self._file_flags()], invite))
            ledger = stack.enter_context(open_ledger(founder.home.ledger_file))
            running = True
            while running:
                running = self._poll()
                on_states(
                    {node.name: now.state if (now := node.status()) else "starting" for node in self._nodes}
                )
                for stored in list(ledger.summaries(after=len(self._summaries))):
                    self._summaries.append(RoundSummary.model_validate_json(stored))
                    on_round(round_result(self._summaries[-1], roles))
            genesis = ledger.genesis()
        assert genesis, "the founder has run"
        return self._result(roles, genesis.digests[DATA_DIGEST])

    def _make_keys(self) -> list[str]:
        """In the roster's order, so that node i is dealt what `lab` deals its node i."""
        peers = []
        fresh = sorted((Key.generate() for _ in self._nodes), key=lambda key: key.peer_id)
        for node, key in zip(self._nodes, fresh, strict=True):
            with node.home.locked():
                peers.append(node.home.ensure_key(key).peer_id)
        return peers

    def _file_flags(self) -> list[str]:
        """The founder's files are on this machine, so they are the joiners' copies too."""
        local = self._nodes[0].home.remembered()
        return [
            f"--{name}={value}" for name, value in (("data", local.data), ("model", local.model)) if value
        ]

    @contextmanager
    def _running(self, node: LocalNode, flags: Sequence[str], invite: str | None = None) -> Iterator[None]:
        command = [sys.executable, "-P", "-m", "dgrpo.node", "start", "--home", str(node.home.folder)]
        command += ["--listen", LOOPBACK, "--rounds", str(self._manifest.rounds), *flags, *node.flags]
        environment = {name: value for name, value in os.environ.items() if name != "DGRPO_INVITE"}
        with node.log_file.open("ab") as log_file:
            self._log_read[node.name] = log_file.tell()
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
        """Passes on the nodes' warnings, and fails if a node has. True while any is running."""
        time.sleep(POLL_EVERY)
        codes = {name: process.poll() for name, process in self._processes.items()}
        for node in self._nodes[: len(codes)]:
            lines = self._new_log_lines(node)
            for line in lines:
                _, marker, warning = line.partition(" warning: ")
                if marker:
                    log.warning("%s: %s", node.name, warning)
            if code := codes[node.name]:
                last = node.log_file.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
                cause = last.removeprefix("error: ") if code > 0 else f"ended by signal {-code}"
                raise (InputError if code == 2 else Halt)(f"{node.name}: {cause}")
        return None in codes.values()

    def _new_log_lines(self, node: LocalNode) -> list[str]:
        with node.log_file.open("rb") as file:
            file.seek(self._log_read[node.name])
            whole, newline, _ = file.read().rpartition(b"\n")
        self._log_read[node.name] += len(whole + newline)
        return whole.decode(errors="replace").splitlines()

    def _result(self, roles: dict[str, Role], data_digest: str) -> Result:
        statuses = [status for node in self._nodes if (status := node.status())]
        held_out, rounds = statuses[0].held_out, self._manifest.rounds
        if rounds not in held_out:
            raise Halt(f"{self._nodes[0].name} stopped at round {statuses[0].round}, not {rounds}")
        return Result(
            rounds=rounds,
            manifest=self._manifest.model_dump(),
            data_digest=data_digest,
            nodes=[
                NodeResult(
                    peer_id=now.peer_id,
                    role=roles[now.peer_id],
                    round=now.round,
                    weights_digest=now.weights_digest,
                )
                for now in statuses
            ],
            before=held_out[0],
            after=held_out[rounds],
            rejected=rejected_fractions(self._summaries, roles),
            history=[round_result(summary, roles) for summary in self._summaries],
        )


@contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    """By default SIGTERM would skip the clean-up and leave the nodes running."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
