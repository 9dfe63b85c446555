"""Step one of a round: a member's completions for its share."""

from dataclasses import replace

from dgrpo.node.round.drills import Attack
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.swarm.deal import Share
from dgrpo.node.swarm.records import Completion


def contribute(trainer: Trainer, share: Share, attack: Attack | None = None) -> list[Completion]:
    if attack and share:
        completions = attack.contribute(trainer, share)
    else:
        completions = trainer.complete([slot.row for slot in share], [slot.seed for slot in share])
    # Token ids mean nothing to another tokenizer.
    return (
        [replace(each, tokens=()) for each in completions] if trainer.manifest.heterogeneous else completions
    )
