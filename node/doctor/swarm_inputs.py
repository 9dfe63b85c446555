"""Checks the flags, the attack and the data against the swarm's manifest."""

from dgrpo.node import entry_points
from dgrpo.node.config.local import require_local_copies
from dgrpo.node.doctor.examined_node import ExaminedNode
from dgrpo.node.doctor.results import CheckResult, Record, failure, ok, skipped
from dgrpo.node.errors import InputError
from dgrpo.node.protocol.membership.genesis import DATA_DIGEST
from dgrpo.node.round.code_versions import code_versions, require_same_code
from dgrpo.node.round.drills import NO_DRILLS, require_suitable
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


def check_data(node: ExaminedNode, manifest: Manifest, record: Record) -> int:
    """Check that the rows load and are the swarm's, and return a rough token count of the longest prompt."""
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
    prompt = task.prompt(max(dataset.training, key=lambda row: len(row.question)))
    tokens = 1 + sum(len(turn["content"]) for turn in prompt) // CHARACTERS_PER_TOKEN
    return min(tokens, manifest.task.max_prompt_tokens or tokens)
