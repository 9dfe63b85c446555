"""Runs every check in order. A check that fails skips only those that need its result."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from dgrpo.node.config.local import ABSENT_FILES_REMEDY, absent_files
from dgrpo.node.doctor import loading, machine, network, swarm_inputs
from dgrpo.node.doctor.disk import check_disk
from dgrpo.node.doctor.examined_node import ExaminedNode
from dgrpo.node.doctor.memory import check_memory
from dgrpo.node.doctor.memory_estimate import Workload
from dgrpo.node.doctor.model_info import find_judge, find_policy
from dgrpo.node.doctor.results import CheckResult, DoctorReport, failure, failure_from, skipped
from dgrpo.node.doctor.samples import check_samples
from dgrpo.node.doctor.speed import Trial, check_speed, swarm_size
from dgrpo.node.policy.model.settings import Engine
from dgrpo.node.round.amending import follow
from dgrpo.node.round.prerequisites import Fault, judge_faults, model_faults, thread_faults
from dgrpo.node.swarm.manifest import Manifest

# The memory estimate assumes this prompt length if the data cannot be read.
USUAL_PROMPT_TOKENS = 256
# The checks that need samples.
SAMPLED = ("rewards", "length", "speed")

# The remedy of each check, for an error that gives none of its own.
REMEDIES = {
    "home": "choose another --home",
    "swarm": "leave out the --set, --defense, --swarm or --preset that says otherwise",
    "port": "choose another --listen",
    "dashboard": "choose another --dashboard, or `off`",
    "attack": "choose another --attack or leave it out; a founder allows attacks with --set drills=true",
    "p2pd": "check --listen, or reinstall hivemind, whose p2pd must be built for this platform",
    "device": "choose another --device or --engine",
    "data": "mend the file, or name another with --data or task.data",
    "model": "check model.name, the network and, for a gated model, HF_TOKEN; or name a folder with --model",
    "judge": "name a folder with --judge model=PATH, or an endpoint with --judge url=URL",
    "sandbox": "reinstall pydantic-monty, or choose a task.name that runs no code",
    "memory": "choose another --device",
    "disk": "choose another --home",
    "loading": "check --model and --data, and the settings that the message names",
    "arithmetic": "choose another --device",
    "rewards": "check task.name, task.reward and --model",
    "speed": "check --device and --memory, since an update would meet the same error",
}
# In their place for a node that joins or resumes, which cannot change the swarm's rules or files.
MEMBER_REMEDIES = {
    "attack": "leave out --attack, or choose another if the swarm allows drills",
    "data": "check the network and, for gated data, HF_TOKEN; or name the founder's copy with --data",
    "model": "check the network and, for a gated model, HF_TOKEN; or name the founder's copy with --model",
    "sandbox": "reinstall pydantic-monty",
    "loading": "use the founder's release of dgrpo, and its copies for --model, --data and --reward",
    "rewards": "use the founder's release of dgrpo and of any plug-in, or tell the founder of this error",
}


@dataclass
class _Results:
    on_result: Callable[[CheckResult], None]
    # Whether the swarm exists already.
    founded: bool
    checks: list[CheckResult] = field(default_factory=list)

    def add(self, result: CheckResult) -> None:
        self.checks.append(result)
        self.on_result(result)

    def skip(self, why: str, *checks: str) -> None:
        for check in checks:
            self.add(skipped(check, why))

    def add_faults(self, faults: Iterable[Fault]) -> bool:
        """Add one result for each check that has faults, and return whether any is a failure."""
        results = swarm_inputs.results_of(faults)
        for each in results:
            self.add(each)
        return any(each.verdict == "failure" for each in results)

    def failed(self) -> list[str]:
        return [each.check for each in self.checks if each.verdict == "failure"]

    @contextmanager
    def guard(self, check: str) -> Iterator[None]:
        """Record any exception as a failure of this check, since a library or plug-in may raise anything."""
        try:
            yield
        except Exception as error:
            remedy = (REMEDIES | MEMBER_REMEDIES if self.founded else REMEDIES)[check]
            self.add(failure_from(check, error, remedy, founded=self.founded))


def run_checks(
    node: ExaminedNode, groups: int, members: Sequence[int], on_result: Callable[[CheckResult], None]
) -> DoctorReport:
    """Run the checks, sampling `groups` groups in the last ones, and pass on each result as it comes.

    `members` are the sizes of swarm to estimate, if not the usual ones.
    """
    results = _Results(on_result, founded=node.plan.founding is None)
    node = _check_swarm_and_network(node, results)
    _check_machine_and_model(node, groups, members, results)
    return DoctorReport(ok=not results.failed(), checks=results.checks)


def _check_swarm_and_network(node: ExaminedNode, results: _Results) -> ExaminedNode:
    """Return the node, with the founding record that a peer has sent if it is a joiner."""
    if node.home_error:
        results.add(failure_from("home", node.home_error, REMEDIES["home"]))
    if node.manifest:
        with results.guard("swarm"):
            results.add(swarm_inputs.check_swarm(node, node.manifest))
    with results.guard("port"):
        results.add(network.check_port(node))
    if node.dashboard:
        with results.guard("dashboard"):
            results.add(machine.check_dashboard(node, *node.dashboard))
    with results.guard("p2pd"):
        if told := asyncio.run(network.check_connections(node, results.add)):
            node = replace(node, genesis=told.genesis, amended=told.amended)
            with results.guard("swarm"):
                results.add(swarm_inputs.check_swarm(node, told.genesis.manifest))
    return node


def _check_machine_and_model(
    node: ExaminedNode, groups: int, members: Sequence[int], results: _Results
) -> None:
    manifest, genesis, local = node.manifest, node.genesis, node.plan.local
    # These stand in for the results of checks that fail, so that memory can still be estimated.
    device, engine, prompt_tokens = torch.device("cpu"), Engine.TRANSFORMERS, USUAL_PROMPT_TOKENS
    model = judge = None

    with results.guard("device"):
        device, engine = machine.check_device(local, manifest or Manifest(), results.add)
    with results.guard("sandbox"):
        results.add(machine.check_sandbox((manifest or Manifest()).task))
    if node.attack:
        with results.guard("attack"):
            results.add(swarm_inputs.check_attack(node.attack, manifest))
    if manifest is None:
        if absent := absent_files(local):
            results.add(failure("files", f"cannot find {', '.join(absent)}", ABSENT_FILES_REMEDY))
        results.skip("it needs the swarm's manifest", "data", "model", "memory", "disk", *SAMPLED)
        return
    with results.guard("data"):
        prompt_tokens = swarm_inputs.check_data(node, manifest, results.add) or prompt_tokens
    with results.guard("model"):
        if not (genesis and results.add_faults(model_faults(genesis, local))):
            model = find_policy(node, manifest, results.add)
    with results.guard("judge"):
        if not (genesis and results.add_faults(judge_faults(genesis, local))):
            judge = find_judge(local, manifest, results.add)
    if genesis:
        results.add_faults(thread_faults(genesis, local))
    if model:
        with results.guard("memory"):
            size = max(members or [swarm_size(node)])
            work = Workload(
                node.as_amended(manifest), local, device, engine, model, prompt_tokens, judge, size
            )
            results.add(check_memory(node, work))
    else:
        results.skip("it needs the model's config", "memory")
    with results.guard("disk"):
        results.add(check_disk(node, node.as_amended(manifest), model))
    if why := _why_not_sample(groups, results):
        results.skip(why, *SAMPLED)
    else:
        _check_training(node, manifest, groups, members, results)


def _why_not_sample(groups: int, results: _Results) -> str | None:
    if not groups:
        return "--groups is 0"
    for check in ("device", "plug-ins", "functions", "data", "held-out", "model", "judge", "memory", "disk"):
        if check in results.failed():
            return f"the {check} check failed"
    memory = next(each.figures for each in results.checks if each.check == "memory")
    if memory["needed"] > memory["free"]:
        return "loading the model could take memory that a running program needs"
    return None


def _check_training(
    node: ExaminedNode, manifest: Manifest, groups: int, members: Sequence[int], results: _Results
) -> None:
    with results.guard("loading"):
        trainer = loading.load_base_model(node, manifest)
        # The founder's trial is of the base model, so this comes before the checkpoint is restored.
        with results.guard("arithmetic"):
            results.add(loading.check_arithmetic(node, trainer))
        follow(trainer, node.amended)
        results.add(
            loading.check_loading(node, trainer, None if "attack" in results.failed() else node.attack)
        )
    if "loading" in results.failed():
        results.skip("loading failed", *SAMPLED)
        return
    trial: Trial | None = None
    with results.guard("rewards"):
        trial = check_samples(node, trainer, groups, results.add)
    if trial is None:
        results.skip("it needs scored samples", "speed")
        return
    with results.guard("speed"):
        results.add(check_speed(node, trainer, trial, members))
