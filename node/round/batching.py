"""From agreed outcomes to the batch that the learner gets."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from dgrpo.node.policy.learner import Group
from dgrpo.node.round.checking import readable_completions
from dgrpo.node.round.drills import GroupFilter
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.swarm.deal import Deal, Slot
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.outcome import Outcomes
from dgrpo.node.swarm.records import Completion, Mark

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    """A completion of an accepted contribution, with what was agreed about it."""

    slot: Slot
    sender: PeerId
    completion: Completion
    mark: Mark


def accepted_entries(
    trainer: Trainer, deal: Deal, outcomes: Outcomes, bodies: Mapping[PeerId, bytes]
) -> list[Entry]:
    """In slot order, so that nothing after this depends on who sampled what."""
    entries = [
        Entry(slot, sender, completion, mark)
        for sender, outcome in outcomes.items()
        if not outcome.refusal
        for slot, completion, mark in zip(
            deal[sender],
            readable_completions(trainer, deal[sender], bodies[sender]),
            outcome.marks,
            strict=True,
        )
    ]
    entries.sort(key=lambda entry: entry.slot)
    for name, defense in sorted(trainer.defenses.items()):
        if isinstance(defense, GroupFilter):
            entries = [
                each for group in _groups(entries) for each in _filtered(trainer, name, defense, group)
            ]
    return entries


def build_batch(trainer: Trainer, entries: Sequence[Entry]) -> list[Group]:
    batch = []
    for group in _groups(entries):
        if rewards := _training_rewards(trainer, group):
            (prompt,) = trainer.prompts([trainer.row(group[0].completion.row)])
            completions = tuple(group[at].completion.tokens for at in rewards)
            batch.append(Group(prompt, completions, tuple(rewards.values())))
    return batch


def _groups(entries: Sequence[Entry]) -> list[list[Entry]]:
    return [list(group) for _, group in groupby(entries, key=lambda entry: entry.slot.prompt)]


def _training_rewards(trainer: Trainer, group: Sequence[Entry]) -> dict[int, float]:
    """By place in the group, for the completions that are trained on."""
    rewards = {}
    for at, entry in enumerate(group):
        objectors = [trainer.defenses.get(name) for name in entry.mark.objections]
        if entry.mark.reward is not None and not any(each is None or each.drops for each in objectors):
            rewards[at] = 0.0 if objectors else entry.mark.reward
    return rewards


def _filtered(trainer: Trainer, name: str, defense: GroupFilter, group: list[Entry]) -> list[Entry]:
    rewards = _training_rewards(trainer, group)
    kept = dict(zip(rewards, defense.keeps(list(rewards.values())), strict=True)) if rewards else {}
    return [
        entry
        if kept.get(at, True)
        else replace(entry, mark=Mark(entry.mark.reward, (*entry.mark.objections, name)))
        for at, entry in enumerate(group)
    ]
