"""A real trainer follows amendments."""

from copy import deepcopy

import pytest
from support.trainers import NATIVE, small_trainer

from dgrpo.node.errors import InputError
from dgrpo.node.policy.training.groups import Group
from dgrpo.node.round.amending import follow, require_room, with_settings
from dgrpo.node.round.drift import drift_probe
from dgrpo.node.swarm.deal import round_slots

CHANGES = {"grpo.prompts": 9, "grpo.group": 2, "sampling.max_tokens": 9}


def step(trainer, round_number):
    """Train on a round's samples, with rewards that differ in every group."""
    size = trainer.manifest.grpo.group
    slots = round_slots(trainer.manifest, round_number, len(trainer.dataset.training))
    rows = [trainer.row(slot.row) for slot in slots]
    texts, prompts = trainer.sample(rows, [slot.seed for slot in slots]), trainer.prompts(rows)
    trainer.learner.update(
        [
            Group(prompts[at], tuple(texts[at : at + size]), tuple(map(float, range(size))))
            for at in range(0, len(slots), size)
        ]
    )
    return trainer.learner.weights_digest(), trainer.learner.optimiser_digest()


@pytest.mark.parametrize("settings", [{}, {"grpo.objective": "dr_grpo"}, NATIVE])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_it_trains_as_one_founded_with_those_settings_would_from_its_state(settings, steps_before):
    trainer, founded = small_trainer(settings), small_trainer(settings | CHANGES)
    for _ in range(steps_before):
        step(trainer, 1)
    optimiser = trainer.learner.optimiser_digest()
    founded.learner.restore(deepcopy(trainer.learner.state()))
    follow(trainer, CHANGES)
    assert trainer.learner.optimiser_digest() == optimiser
    assert step(trainer, 2) == step(founded, 2)


def test_defenses_are_given_the_new_length():
    trainer = small_trainer()
    follow(trainer, CHANGES)
    assert trainer.defenses["seed"]._sampling.max_tokens == 9


def test_the_judge_is_not_loaded_again():
    trainer = small_trainer({"defenses": ["judge"]})
    judge = trainer.defense_context.build_judge()
    follow(trainer, CHANGES)
    assert judge in vars(trainer.defenses["judge"]).values()


def test_the_drift_probe_keeps_its_founding_size():
    trainer = small_trainer({"slack": 0.05})
    probe = drift_probe(trainer, 1)
    follow(trainer, {"grpo.prompts": 1, "sampling.max_tokens": 1})
    assert drift_probe(trainer, 1) == probe


def test_a_copy_keeps_its_length_whatever_the_trainer_follows():
    trainer = small_trainer()
    short = with_settings(trainer, {"sampling.max_tokens": 2})
    follow(trainer, {"sampling.max_tokens": 3})
    lengths = [len(each.sample([trainer.row(0)], [0])[0]) for each in (short, trainer)]
    assert lengths == [2, 3]


def test_a_length_that_the_model_cannot_read_is_refused():
    trainer = small_trainer()
    too_long = trainer.manifest.changed({"sampling.max_tokens": trainer.model.context_size})
    with pytest.raises(InputError, match=r"sampling.max_tokens can be at most \d+"):
        require_room(trainer, too_long)
