"""Contribute, check, batch and update: the steps of a round that need the model or the data."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from dgrpo.node.policy.learner import Group, Update
from dgrpo.node.round.drills import Attack, Case
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.swarm.deal import Deal, Share, Slot
from dgrpo.node.swarm.identity import PeerId, short
from dgrpo.node.swarm.messages import Reason, Refused, digest_of
from dgrpo.node.swarm.outcome import Outcomes
from dgrpo.node.swarm.records import Completion, Mark, Verdict, decode_contribution

log = logging.getLogger(__name__)

SHAPE = "shape"
# How many rounds in a row may teach nothing before a warning.
PATIENCE = 5


@dataclass(frozen=True)
class Entry:
    """A completion of an accepted contribution, with what was agreed about it."""

    slot: Slot
    sender: PeerId
    completion: Completion
    mark: Mark


def contribute(trainer: Trainer, share: Share, attack: Attack | None = None) -> list[Completion]:
    if attack:
        return attack.contribute(trainer, share)
    return trainer.complete([slot.row for slot in share], [slot.seed for slot in share])


def check(trainer: Trainer, sender: PeerId, share: Share, body: bytes, *, defend: bool = True) -> Verdict:
    try:
        completions = decode_contribution(body, len(share))
        _check_rows(trainer, share, completions)
        for completion in completions:
            _check_tokens(trainer, completion)
    except Refused as refusal:
        log.warning("refused the contribution of %s: %s", short(sender), refusal)
        return Verdict(digest_of(body), SHAPE)
    rows = [trainer.row(completion.row) for completion in completions]
    objections: list[tuple[str, ...]] = [() for _ in completions]
    if defend and trainer.defenses and completions:
        cases = [
            Case(row, prompt, completion.tokens, completion.text)
            for row, prompt, completion in zip(rows, trainer.prompts(rows), completions, strict=True)
        ]
        accepted = {name: defense.accepts(cases) for name, defense in sorted(trainer.defenses.items())}
        objections = [tuple(name for name in accepted if not accepted[name][at]) for at in range(len(cases))]
    marks = tuple(
        Mark(trainer.reward(row, completion.text), objected)
        for row, completion, objected in zip(rows, completions, objections, strict=True)
    )
    return Verdict(digest_of(body), marks=marks)


def contradiction(outcome: Verdict, own: Verdict) -> str | None:
    """What is plainly false in an outcome, going by this member's own check. Defenses may differ."""
    if outcome.refusal:
        return None
    if own.refusal or len(own.marks) != len(outcome.marks):
        return f"it fails the {own.refusal or SHAPE} check here"
    for agreed, mine in zip(outcome.marks, own.marks, strict=True):
        if agreed.reward is not None and mine.reward is not None and agreed.reward != mine.reward:
            return f"a reward of {agreed.reward} is {mine.reward} here"
    return None


def accepted_entries(deal: Deal, outcomes: Outcomes, bodies: Mapping[PeerId, bytes]) -> list[Entry]:
    """In slot order, so that nothing after this depends on who sampled what."""
    entries = [
        Entry(slot, sender, completion, mark)
        for sender, outcome in outcomes.items()
        if not outcome.refusal
        for slot, completion, mark in zip(
            deal[sender], decode_contribution(bodies[sender], len(deal[sender])), outcome.marks, strict=True
        )
    ]
    return sorted(entries, key=lambda entry: entry.slot)


def build_batch(trainer: Trainer, entries: Sequence[Entry]) -> list[Group]:
    batch = []
    for (_, row), group in groupby(entries, key=lambda entry: (entry.slot.prompt, entry.completion.row)):
        rewarded = [
            (entry.completion.tokens, reward)
            for entry in group
            if (reward := _training_reward(trainer, entry.mark)) is not None
        ]
        if rewarded:
            completions, rewards = zip(*rewarded, strict=True)
            batch.append(Group(trainer.prompts([trainer.row(row)])[0], completions, rewards))
    return batch


def update(trainer: Trainer, batch: Sequence[Group]) -> Update:
    done = trainer.learner.update(batch)
    if done.skipped_steps:
        log.warning("a gradient was not finite, so its step was left out; if that recurs, lower grpo.lr")
    trainer.rounds_without_signal = 0 if done.groups_with_signal else trainer.rounds_without_signal + 1
    if trainer.rounds_without_signal % (10 * PATIENCE) == PATIENCE:
        log.warning("no signal for %d rounds: %s", trainer.rounds_without_signal, _why_no_signal(batch))
    return done


def _training_reward(trainer: Trainer, mark: Mark) -> float | None:
    defenses = [trainer.defenses.get(name) for name in mark.objections]
    if mark.reward is None or any(defense is None or defense.drops for defense in defenses):
        return None
    return 0.0 if defenses else mark.reward


def _check_rows(trainer: Trainer, share: Share, completions: Sequence[Completion]) -> None:
    group_rows: dict[int, int] = {}
    for slot, completion in zip(share, completions, strict=True):
        chosen = trainer.manifest.prompts == "chosen"
        expected = group_rows.setdefault(slot.prompt, completion.row) if chosen else slot.row
        if completion.row != expected or completion.row >= len(trainer.dataset.training):
            raise Refused(Reason.MALFORMED, f"row {completion.row} is not the one for prompt {slot.prompt}")


def _check_tokens(trainer: Trainer, completion: Completion) -> None:
    model, tokens, max_tokens = trainer.model, completion.tokens, trainer.manifest.sampling.max_tokens
    if not 1 <= len(tokens) <= max_tokens:
        raise Refused(Reason.MALFORMED, f"a completion has {len(tokens)} tokens, not 1 to {max_tokens}")
    if max(tokens) >= model.vocabulary_size:
        raise Refused(Reason.MALFORMED, f"token {max(tokens)} is not in the vocabulary")
    if any(token in model.stop_tokens for token in tokens[:-1]):
        raise Refused(Reason.MALFORMED, "a completion goes on after its stop token")
    if len(tokens) < max_tokens and tokens[-1] not in model.stop_tokens:
        raise Refused(Reason.MALFORMED, "a completion ends early, with no stop token")
    # Decoding, never encoding: a sampler may split a word as the tokenizer would not.
    if model.decode_completion(tokens) != completion.text:
        raise Refused(Reason.MALFORMED, "a completion's tokens do not decode to its text")


def _why_no_signal(batch: Sequence[Group]) -> str:
    rewards = {reward for group in batch for reward in group.rewards}
    if not rewards:
        return "no completion was accepted and scored"
    cause = "GRPO learns from differences within a group, and "
    if rewards == {0.0}:
        return cause + "every reward is 0; try task.examples, task.form_credit or more sampling.max_tokens"
    return (
        cause + "each group's rewards are equal; try other rows, or more grpo.group or sampling.temperature"
    )
