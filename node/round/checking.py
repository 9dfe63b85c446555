"""A member's own verdict on a contribution: its shape, its rewards and the defenses."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from dgrpo.node.policy.model import Tokens
from dgrpo.node.round.drills import Case, Reviewer
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.swarm.deal import Share
from dgrpo.node.swarm.identity import PeerId, short
from dgrpo.node.swarm.messages import Reason, Refused, digest_of
from dgrpo.node.swarm.records import Completion, Mark, Verdict, decode_contribution
from dgrpo.node.tasks.task import Row

log = logging.getLogger(__name__)

SHAPE = "shape"
# The time that one contribution may waste on rewards that come to nothing, such as programs that time out.
WASTED_SECONDS = 2.0


def check(trainer: Trainer, sender: PeerId, share: Share, body: bytes, *, defend: bool = True) -> Verdict:
    try:
        completions = readable_completions(trainer, share, body)
        _check_rows(trainer, share, completions)
        for completion in [] if trainer.manifest.heterogeneous else completions:
            _check_tokens(trainer, completion)
    except Refused as refusal:
        log.warning("refused the contribution of %s: %s", short(sender), refusal)
        return Verdict(digest_of(body), SHAPE)
    rows = [trainer.row(completion.row) for completion in completions]
    objections = _objections(trainer, rows, completions) if defend else [()] * len(rows)
    return Verdict(digest_of(body), marks=tuple(map(Mark, _rewards(trainer, rows, completions), objections)))


def readable_completions(trainer: Trainer, share: Share, body: bytes) -> list[Completion]:
    """With this member's tokens: the ones sent, or in a heterogeneous swarm its own for the text."""
    completions = decode_contribution(body, len(share))
    if not trainer.manifest.heterogeneous:
        return completions
    max_tokens = trainer.manifest.sampling.max_tokens
    return [
        replace(each, tokens=trainer.model.encode_completion(each.text, max_tokens)) for each in completions
    ]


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


def _rewards(trainer: Trainer, rows: Sequence[Row], completions: Sequence[Completion]) -> list[float | None]:
    rewards: list[float | None] = []
    wasted = 0.0
    for row, completion in zip(rows, completions, strict=True):
        started = time.monotonic()
        # In a heterogeneous swarm, a peer's text may spell this tokenizer's special tokens.
        scorable = wasted < WASTED_SECONDS and not _untrainable(trainer, completion.tokens)
        rewards.append(trainer.reward(row, completion.text) if scorable else None)
        if rewards[-1] is None:
            wasted += time.monotonic() - started
    return rewards


def _objections(
    trainer: Trainer, rows: Sequence[Row], completions: Sequence[Completion]
) -> list[tuple[str, ...]]:
    reviewers = {name: each for name, each in sorted(trainer.defenses.items()) if isinstance(each, Reviewer)}
    if not (reviewers and completions):
        return [()] * len(completions)
    cases = [
        Case(row, prompt, completion.tokens, completion.text)
        for row, prompt, completion in zip(rows, trainer.prompts(rows), completions, strict=True)
    ]
    accepted = {name: reviewer.accepts(cases) for name, reviewer in reviewers.items()}
    return [tuple(name for name in accepted if not accepted[name][at]) for at in range(len(cases))]


def _check_rows(trainer: Trainer, share: Share, completions: Sequence[Completion]) -> None:
    group_rows: dict[int, int] = {}
    for slot, completion in zip(share, completions, strict=True):
        chosen = trainer.manifest.prompts == "chosen"
        expected = group_rows.setdefault(slot.prompt, completion.row) if chosen else slot.row
        if completion.row != expected or completion.row >= len(trainer.dataset.training):
            raise Refused(Reason.MALFORMED, f"row {completion.row} is not the one for prompt {slot.prompt}")


def _untrainable(trainer: Trainer, tokens: Tokens) -> str | None:
    if max(tokens) >= trainer.model.vocabulary_size:
        return f"token {max(tokens)} is not in the vocabulary"
    if any(token in trainer.model.stop_tokens for token in tokens[:-1]):
        return "a completion goes on after its stop token"
    return None


def _check_tokens(trainer: Trainer, completion: Completion) -> None:
    model, tokens, max_tokens = trainer.model, completion.tokens, trainer.manifest.sampling.max_tokens
    if not 1 <= len(tokens) <= max_tokens:
        raise Refused(Reason.MALFORMED, f"a completion has {len(tokens)} tokens, not 1 to {max_tokens}")
    if cause := _untrainable(trainer, tokens):
        raise Refused(Reason.MALFORMED, cause)
    if len(tokens) < max_tokens and tokens[-1] not in model.stop_tokens:
        raise Refused(Reason.MALFORMED, "a completion ends early, with no stop token")
    # Decoding, never encoding: a sampler may split a word as the tokenizer would not.
    if model.decode_completion(tokens) != completion.text:
        raise Refused(Reason.MALFORMED, "a completion's tokens do not decode to its text")
