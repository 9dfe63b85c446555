"""Checks the flags, the attack and the data against the swarm's manifest."""

from collections.abc import Iterable

from dgrpo.node import entry_points
from dgrpo.node.config.local import require_local_copies
from dgrpo.node.doctor.examined_node import ExaminedNode
from dgrpo.node.doctor.results import CheckResult, Record, failure, ok, skipped, warning
from dgrpo.node.errors import InputError
from dgrpo.node.protocol.membership.genesis import DATA_DIGEST
from dgrpo.node.round.code_versions import code_versions, require_same_code
from dgrpo.node.round.drills import NO_DRILLS, require_suitable
from dgrpo.node.round.prerequisites import Fault, held_out_faults, task_faults
from dgrpo.node.swarm.identity import short
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.tasks.dataset import dataset_for
from dgrpo.node.tasks.function_task import build_task

# Memory is estimated before any tokenizer is loaded.
CHARACTERS_PER_TOKEN = 3


def check_swarm(node: ExaminedNode, manifest: Manifest) -> CheckResult:
    """Check that the flags agree with the manifest, and that the home's key has not been evicted."""
    node.plan.require_fit(manifest)
    which = f"swarm {node.genesis.swarm.hex():.8}" if node.genesis else "a new swarm"
    detail = f"{which} trains {manifest.model.name:.100} on the {manifest.task.name} task"
    if home := node.used_home:
        for how, peers in (("evicted", home.roster.evicted), ("removed", home.roster.removed)):
            if home.me in peers:
                detail = f"this home's key was {how} from {which} in round {peers[home.me]}"
                return failure("swarm", detail, "join from a new --home, with a new invite")
        detail += f"; {short(home.me)} is {'running' if node.running else 'stopped'} after round {home.round}"
    return ok("swarm", detail)


def check_attack(name: str, manifest: Manifest | None) -> CheckResult:
    """Check that the attack is installed, and that the swarm allows it and suits it."""
    entry_points.require("attack", name)
    if manifest is None:
        return skipped("attack", "it needs the swarm's manifest")
    if not manifest.drills:
        raise InputError(NO_DRILLS)
    task = entry_points.build("task", manifest.task.name, manifest.task)
    require_suitable(name, entry_points.build("attack", name, manifest, task))
    return ok("attack", f"the swarm allows drills, and the {name} attack suits it")


def results_of(faults: Iterable[Fault]) -> list[CheckResult]:
    """Return one result for each check that has faults. Several faults and remedies are numbered."""
    by_check: dict[str, list[Fault]] = {}
    for fault in faults:
        by_check.setdefault(fault.check, []).append(fault)
    results = []
    for check, found in by_check.items():
        verdict = failure if any(each.is_fatal for each in found) else warning
        details, remedies = [each.detail for each in found], [each.remedy for each in found]
        results.append(verdict(check, _numbered(details), _numbered(remedies)))
    return results


def _numbered(texts: list[str]) -> str:
    if len(set(texts)) == 1:
        return texts[0]
    return "; ".join(f"({number}) {text}" for number, text in enumerate(texts, start=1))


def check_data(node: ExaminedNode, manifest: Manifest, record: Record) -> int | None:
    """Check the rows and the code that scores them. Return a rough token count of the longest prompt."""
    try:
        return _load_data(node, manifest, record)
    except InputError:
        results = results_of(task_faults(node.genesis, node.plan.local)) if node.genesis else []
        for each in results:
            record(each)
        if not (failed := [each.check for each in results if each.verdict == "failure"]):
            raise
    if "data" not in failed:
        record(skipped("data", f"no fault so far, but the {failed[0]} check failed"))
    return None


def _load_data(node: ExaminedNode, manifest: Manifest, record: Record) -> int:
    # The default model stands in, so that a missing model fails only its own check.
    manifest, local = node.published(manifest.changed({"model.name": Manifest().model.name}))
    require_local_copies(manifest, local)
    task = build_task(manifest.task, local.rewards)
    if node.genesis:
        require_same_code(code_versions(manifest, task), node.genesis.digests)
    dataset = dataset_for(task, local.pinned(manifest.task), local.data, local.eval_data)
    if node.genesis and node.genesis.digests.get(DATA_DIGEST) != dataset.digest:
        raise InputError("your data set differs from the swarm's; name the founder's copy with --data")
    counts = {"training_rows": len(dataset.training), "held_out_rows": len(dataset.held_out)}
    record(ok("data", "{:,} rows to train on, and {:,} held out".format(*counts.values()), **counts))
    if node.genesis and node.plan.evaluate:
        for each in results_of(held_out_faults(node.genesis, local, dataset.eval_digest)):
            record(each)
    prompt = task.prompt(max(dataset.training, key=lambda row: len(row.question)))
    tokens = 1 + sum(len(turn["content"]) for turn in prompt) // CHARACTERS_PER_TOKEN
    return min(tokens, manifest.task.max_prompt_tokens or tokens)
