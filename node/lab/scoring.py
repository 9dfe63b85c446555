"""Scores a home's round, or any model, on held-out prompts, just as a node does."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from dgrpo.node import plugins
from dgrpo.node.errors import InputError
from dgrpo.node.lab.forking import FILES, with_settings
from dgrpo.node.lab.history import History
from dgrpo.node.lab.model_card import RECORD_FILE, Record
from dgrpo.node.policy.lora import adapter_base, load_adapters
from dgrpo.node.policy.source import local_folder, named_folder
from dgrpo.node.round.assembly import build_trainer
from dgrpo.node.round.instalments import Instalments
from dgrpo.node.round.measures import Evaluation
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.store.home import read_stored
from dgrpo.node.store.local import FILE_LABEL, Local
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.tasks.dataset import dataset_for

log = logging.getLogger(__name__)


class Score(Evaluation):
    """The field names are those of the JSON."""

    # Of the reward, over prompts. None with only one.
    standard_error: float | None
    prompts: int
    # How many of them are also training rows. None where those are not at hand.
    seen_in_training: int | None
    task: str
    # The name that was given, or else the home's swarm, round and digest.
    model: str | None = None
    swarm_id: str | None = None
    round: int | None = None
    weights_digest: str | None = None


@dataclass(frozen=True)
class Exam:
    """A task as a swarm has it, with this machine's files, and what the user changes about it."""

    manifest: Manifest
    local: Local
    changes: Mapping[str, Any]

    def trainer(self, settings: Mapping[str, Any]) -> Trainer:
        manifest, local = with_settings(self.manifest, self.local, self.changes)
        if manifest.task.eval_data.startswith(FILE_LABEL) and local.eval_data is None:
            name = manifest.task.eval_data.removeprefix(FILE_LABEL)
            raise InputError(
                f"the held-out rows are in {name!r:.100}; get a copy and name it with --eval-data"
            )
        if manifest.task.data.startswith(FILE_LABEL) and local.data is None and not manifest.task.examples:
            # Held-out rows of their own need no training rows, unless those supply the worked examples.
            local = replace(local, data=local.eval_data)
        # Nothing is checked or trained.
        manifest = manifest.changed({"defenses": [], "grpo.kl": 0.0, **settings})
        return build_trainer(manifest, replace(local, engine=None, precision=None, defenses=None))

    def score(self, trainer: Trainer) -> Score:
        held_out = trainer.dataset.held_out
        if not held_out:
            raise InputError("this task has no held-out rows here; name a file of them with --eval-data")
        if seen := self._seen_in_training(trainer):
            log.warning("%d of the %d prompts are also training rows", seen, len(held_out))
        log.info("sampling %d completions", len(held_out) * trainer.manifest.task.eval_samples)
        instalments = Instalments(trainer)
        evaluation = instalments.advance()
        assert evaluation, "there is no deadline"
        return Score(
            **evaluation.model_dump(),
            standard_error=instalments.standard_error(),
            prompts=len(held_out),
            seen_in_training=seen,
            task=trainer.manifest.task.name,
        )

    def _seen_in_training(self, trainer: Trainer) -> int | None:
        """By the swarm's own split, since a larger `task.eval_size` takes rows that it trained on."""
        dataset, settings = trainer.dataset, self.manifest.task
        if settings.data.startswith(FILE_LABEL) and self.local.data is None:
            return None
        if trainer.manifest.task != settings:
            task = plugins.load("task", settings.name)(settings)
            dataset = dataset_for(task, settings, self.local.data, None)
        trained_on = {row.question for row in dataset.training}
        return sum(row.question in trained_on for row in trainer.dataset.held_out)


def score_round(history: History, round_number: int, exam: Exam) -> Score:
    # First, so that a bad setting or file is named before the slow part.
    trainer = exam.trainer({})
    trained = history.trainer_at(round_number, exam.local).learner
    with trainer.learner.borrowing(trained.weights()):
        score = exam.score(trainer)
    score.swarm_id, score.round = history.genesis.swarm.hex(), round_number
    score.weights_digest = trained.weights_digest().hex()
    return score


def score_model(name: str, exam: Exam, data_digest: str | None = None) -> Score:
    """`data_digest` is of the rows that the swarm had."""
    own_folder = local_folder(name)
    folder = own_folder or named_folder(name)
    base = adapter_base(folder)
    if base and not own_folder:
        # A stranger's adapter does not get to name a path.
        base = str(named_folder(base))
    exam = replace(exam, local=replace(exam.local, model=base or name))
    trainer = exam.trainer({"lora.rank": 0})
    same_task = trainer.manifest.task == exam.manifest.task and not exam.changes.keys() & FILES.keys()
    if same_task and data_digest not in (None, trainer.dataset.digest):
        raise InputError("your data set differs from the swarm's; to score on other rows, use --eval-data")
    if base:
        load_adapters(trainer.model.network, folder)
    return exam.score(trainer).model_copy(update={"model": name})


def export_record(name: str) -> Record | None:
    folder = local_folder(name) or named_folder(name)
    return read_stored(folder / RECORD_FILE, Record)
