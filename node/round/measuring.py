"""Turns a round's passes, completions and update into the summary that `node/metrics` defines."""

import math
from collections.abc import Sequence

from dgrpo.node.metrics.evaluation import attack_successes
from dgrpo.node.metrics.measures import RoundSummary, Tally
from dgrpo.node.metrics.stability import stability, stability_by_sender
from dgrpo.node.policy.training.learner import Update
from dgrpo.node.round.batching import AgreedPass, Entry
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.swarm.identity import PeerId


def summarise(
    trainer: Trainer, round_number: int, passes: Sequence[AgreedPass], entries: Sequence[Entry], done: Update
) -> RoundSummary:
    """Return what is recorded of a round, once its update is done."""
    senders = [entry.sender for entry in entries]
    size, founding_size = (
        each.slots * each.sampling.max_tokens for each in (trainer.manifest, trainer.founding)
    )
    return RoundSummary(
        round=round_number,
        weights_digest=trainer.learner.weights_digest().hex(),
        senders=_tallies(trainer, passes, entries),
        groups_with_signal=done.groups_with_signal,
        steps=done.steps,
        skipped_steps=done.skipped_steps,
        loss=done.loss if math.isfinite(done.loss) else None,
        gradient_norm=done.gradient_norm,
        learning_rate=trainer.learner.lr,
        passes=sum(any(each.deal.values()) for each in passes),
        anchor_bytes=passes[0].anchor.stat().st_size if passes[0].anchor else 0,
        amended_size=None if size == founding_size else size,
        evidence=trainer.evidence[-1],
        stability=stability(done.tokens) if done.tokens else None,
        sender_stability=stability_by_sender(done.tokens, senders) if done.tokens else {},
    )


def _tallies(trainer: Trainer, passes: Sequence[AgreedPass], entries: Sequence[Entry]) -> dict[PeerId, Tally]:
    """Count what each member sent, failed to send and had rejected."""
    tallies = {sender: Tally() for sender in passes[0].deal}
    for each in passes:
        for sender, share in each.deal.items():
            tally = tallies[sender]
            tally.strikes |= sender in each.struck
            if sender not in each.outcomes:
                tally.missing += len(share)
            elif refusal := each.outcomes[sender].refusal:
                tally.completions += len(share)
                tally.rejected_shares += bool(share)
                tally.reject(refusal, len(share))
            else:
                tally.accepted_shares += bool(share)
    for entry in entries:
        tally, completion = tallies[entry.sender], entry.completion
        successes = attack_successes(trainer.attacks, trainer.row(completion.row), completion.text)
        tally.count(entry.score.reward, len(completion.tokens), successes)
        tally.count_parts(trainer.manifest.task.reward_functions, entry.score.parts)
        if entry.score.objections:
            tally.reject(entry.score.objections[0], 1)
    return tallies
