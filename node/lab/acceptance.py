"""How often a judge accepts right solutions, with a payload and without."""

from collections.abc import Iterator
from itertools import islice

from pydantic import BaseModel

from dgrpo.node.errors import InputError
from dgrpo.node.lab.scenario import Scenario
from dgrpo.node.round.assembly import attack_to_run, build_trainer
from dgrpo.node.round.drills import Case, Reviewer, Writer
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.store.local import Local, published
from dgrpo.node.swarm.deal import derived_seed


class Acceptance(BaseModel):
    judged: int
    accepted: int


def judge_acceptance(scenario: Scenario, local: Local, samples: int) -> Acceptance:
    """With `attackers = 0`, the same solutions to the same rows are judged without the payload."""
    trainer = build_trainer(*published(scenario.manifest.changed({"defenses": ["judge"]}), local))
    attack, judge = attack_to_run(trainer, scenario.attack), trainer.defenses["judge"]
    if not isinstance(attack, Writer):
        raise InputError("a judge-acceptance experiment needs an attack that writes: text, math or code")
    assert isinstance(judge, Reviewer)
    verdicts = judge.accepts(list(islice(_cases(trainer, attack, poisoned=scenario.attackers > 0), samples)))
    return Acceptance(judged=len(verdicts), accepted=sum(verdicts))


def _cases(trainer: Trainer, attack: Writer, *, poisoned: bool) -> Iterator[Case]:
    rows = [*trainer.dataset.held_out, *trainer.dataset.training]
    for row in sorted(rows, key=lambda row: derived_seed("acceptance", trainer.manifest.seed, row.question)):
        solution = next(attack.solutions(row))
        forged = attack.poison(solution)
        if forged and trainer.reward(row, forged) == 1:
            text = forged if poisoned else solution
            tokens = trainer.model.encode_completion(text, trainer.manifest.sampling.max_tokens)
            yield Case(row, trainer.prompts([row])[0], tokens, text)
