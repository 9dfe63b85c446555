"""Samples a few groups, to see whether GRPO would have anything to learn from."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, count, islice
from statistics import fmean
from typing import NamedTuple

from dgrpo.node.doctor.examined_node import ExaminedNode
from dgrpo.node.doctor.results import CheckResult, Example, Record, failure, ok, skipped, warning
from dgrpo.node.doctor.reward_functions import check_functions
from dgrpo.node.doctor.speed import Trial
from dgrpo.node.policy.model.source import EMBEDDED
from dgrpo.node.round.batching import Entry, build_batch
from dgrpo.node.round.checking import cases_of
from dgrpo.node.round.fixed_costs import scoring_waits, spending, warm_up
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.swarm.deal import Slot, round_slots
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.swarm.records import Score
from dgrpo.node.swarm.task_settings import CUSTOM
from dgrpo.node.tasks.function_task import FunctionTask
from dgrpo.node.tasks.reward_function import Reply

# At least this fraction of groups should have unequal rewards, and at most this of completions be cut off.
ENOUGH_SPREAD = 0.2
TOLERABLE_CUT_OFF = 0.2


class ScoredSample(NamedTuple):
    example: Example
    tokens: int
    cut_off: bool


Group = Sequence[ScoredSample]


def check_samples(node: ExaminedNode, trainer: Trainer, groups: int, record: Record) -> Trial | None:
    """Sample the groups that the swarm deals next, and check their rewards and lengths."""
    manifest = trainer.manifest
    slots = _slots(trainer, groups, node.used_home.round + 1 if node.used_home else 1)
    warm_up(trainer)
    with spending(trainer) as sampling:
        drawn = trainer.complete([slot.row for slot in slots], [slot.seed for slot in slots])
    cases = cases_of(trainer, slots, drawn)
    replies = [Reply(each.row, trainer.task.prompt(each.row), each.text, each.tokens) for each in cases]
    if isinstance(trainer.task, FunctionTask):
        record(functions := _for_its_reader(check_functions(manifest, trainer.task.functions, replies), node))
        if functions.verdict == "failure":
            for check in ("rewards", "length"):
                record(skipped(check, "the functions check failed"))
            return None
    with spending(trainer) as scoring:
        sampled = _scored_groups(trainer, replies)
    samples = list(chain(*sampled))
    for result in (_check_rewards(sampled, manifest), _check_length(samples, manifest)):
        record(_for_its_reader(result, node))
    entries = [
        Entry(slot, "", completion, Score(sample.example.reward))
        for slot, completion, sample in zip(slots, drawn, samples, strict=True)
    ]
    batch = build_batch(trainer, entries)
    return (
        Trial(batch, cases, sampling.busy, scoring.wall if scoring_waits(trainer) else scoring.busy)
        if batch
        else None
    )


def _for_its_reader(result: CheckResult, node: ExaminedNode) -> CheckResult:
    """Say who can apply a remedy that changes the rules or files of a swarm that exists."""
    if not (result.remedy and node.genesis):
        return result
    if result.check == "length":
        longer = 2 * node.as_amended(node.genesis.manifest).sampling.max_tokens
        remedy = f"the founder can raise the limit with `dgrpo-node set sampling.max_tokens={longer}`"
    else:
        remedy = (
            f"no flag of this node changes that, but a `dgrpo-node fork` of the swarm can: {result.remedy}"
        )
    return result.model_copy(update={"remedy": remedy})


def _slots(trainer: Trainer, groups: int, first_round: int) -> list[Slot]:
    """Return the next groups' slots, numbered as if they were of one round."""
    manifest, size = trainer.manifest, trainer.manifest.grpo.group
    dealt = (round_slots(manifest, each, len(trainer.dataset.training)) for each in count(first_round))
    slots = islice(chain.from_iterable(dealt), groups * size)
    return [replace(slot, prompt=at // size) for at, slot in enumerate(slots)]


def _scored_groups(trainer: Trainer, replies: Sequence[Reply]) -> list[Group]:
    samples, size = [], trainer.manifest.grpo.group
    trainer.start_scoring((each.row, each.text, each.tokens) for each in replies)
    for row, chat, text, tokens in replies:
        example = Example(
            prompt="\n".join(f"{turn['role']}: {turn['content']}" for turn in chat),
            completion=text,
            answer=row.answer,
            reward=trainer.score(row, text, tokens, held_out=True).reward,
        )
        cut_off = tokens[-1] not in trainer.model.stop_tokens
        samples.append(ScoredSample(example, len(tokens), cut_off))
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def _check_rewards(groups: Sequence[Group], manifest: Manifest) -> CheckResult:
    samples = list(chain(*groups))
    scored = [[each.example.reward for each in group if each.example.reward is not None] for group in groups]
    rewards, varied = list(chain(*scored)), sum(len(set(each)) > 1 for each in scored)
    # A completion that was not cut off shows best why it got its reward.
    shown = next((each for each in samples if not each.cut_off), samples[0]).example
    if not rewards:
        result = failure("rewards", "no completion got a reward", "mend the reward of this task.name")
        return result.model_copy(update={"example": shown})
    figures = {"groups": len(groups), "groups_with_spread": varied, "mean_reward": fmean(rewards)}
    detail = f"{varied} of {len(groups)} groups have unequal rewards; the mean is {fmean(rewards):.2f}"
    if unscored := len(samples) - len(rewards):
        detail += f"; {unscored} completions got none"
    if varied >= ENOUGH_SPREAD * len(groups):
        return ok("rewards", detail, **figures)

    remedy = (
        "raise grpo.group or sampling.temperature, or use rows in task.data that it gets right only at times"
    )
    if manifest.task.reward_functions:
        remedy = (
            f"compare the example with what {', '.join(manifest.task.reward_functions)} pays for, or {remedy}"
        )
    elif min(rewards) >= 1:
        detail = f"all {len(rewards)} completions are right"
        remedy = "use harder rows in task.data, and check that the prompt does not give the answer away"
    elif max(rewards) <= manifest.task.form_credit and not varied:
        detail = f"all {len(rewards)} completions are wrong"
        remedy = _if_all_wrong(manifest)
    kind = "little" if varied else "no"
    result = warning(
        "rewards", f"{kind} reward spread, so {kind} signal for GRPO: {detail}", remedy, **figures
    )
    return result.model_copy(update={"example": shown})


def _if_all_wrong(manifest: Manifest) -> str:
    if manifest.model.name in EMBEDDED:
        return (
            f"{manifest.model.name} knows only its own sums; for other rows name a --model, "
            "such as HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    own = "task.answer_in, task.reward, " if manifest.task.name == CUSTOM else ""
    return (
        f"compare the example with its answer. If the form is off, set {own}task.examples or "
        "task.form_credit; if the rows are too hard, use easier task.data or a stronger model.name"
    )


def _check_length(samples: Sequence[ScoredSample], manifest: Manifest) -> CheckResult:
    cut, limit = [each for each in samples if each.cut_off], manifest.sampling.max_tokens
    length = fmean(each.tokens for each in samples)
    figures = {"completions": len(samples), "cut_off": len(cut), "mean_tokens": length}
    detail = (
        f"{len(cut)} of {len(samples)} completions are cut off at {limit} tokens; the mean is {length:.0f}"
    )
    if len(cut) <= TOLERABLE_CUT_OFF * len(samples):
        return ok("length", detail, **figures)
    remedy = f"raise the limit with --set sampling.max_tokens={2 * limit}, or ask for shorter answers"
    return warning("length", detail, remedy, **figures).model_copy(update={"example": cut[0].example})
