"""The end of a round, from agreed outcomes to new weights."""

from collections.abc import Mapping

from dgrpo.node.round.measures import RoundSummary
from dgrpo.node.round.measuring import summarise
from dgrpo.node.round.steps import accepted_entries, build_batch, update
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.swarm.deal import Deal
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.outcome import Outcomes


def apply_round(
    trainer: Trainer, round_number: int, deal: Deal, outcomes: Outcomes, bodies: Mapping[PeerId, bytes]
) -> RoundSummary:
    entries = accepted_entries(deal, outcomes, bodies)
    done = update(trainer, build_batch(trainer, entries))
    return summarise(trainer, round_number, deal, outcomes, entries, done)
