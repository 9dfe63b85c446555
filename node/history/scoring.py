"""Scores a home's round, or any model, on held-out prompts, just as a node does."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dgrpo.node import entry_points
from dgrpo.node.config.local import FILE_LABEL, FOLDER_LABEL, Local
from dgrpo.node.errors import InputError
from dgrpo.node.history.forking import FILES, with_reward_copies, with_settings
from dgrpo.node.history.model_card import RECORD_FILE, Record
from dgrpo.node.history.rounds import History
from dgrpo.node.metrics.incremental_evaluation import IncrementalEvaluation
from dgrpo.node.metrics.measures import Evaluation
from dgrpo.node.policy.model.lora import adapter_base, adapter_revision, load_adapters
from dgrpo.node.policy.model.source import local_folder, named_folder
from dgrpo.node.protocol.membership.genesis import DATA_DIGEST, HUB_COMMIT
from dgrpo.node.round.assembly import build_trainer
from dgrpo.node.round.code_versions import require_same_code
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.store.home import read_stored
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.tasks.dataset import Dataset, dataset_for
from dgrpo.node.tasks.reward_files import RewardFile

log = logging.getLogger(__name__)


class HeldOutScore(Evaluation):
    """The result of `eval`. The field names are those of the JSON."""

    # The reward's standard error over prompts, or None if there is only one.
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
class Scorer:
    """Scores models on a swarm's task, with this machine's files and the settings that the user changes."""

    manifest: Manifest
    local: Local
    changes: Mapping[str, Any]
    # The files that `--reward` names, and the founding record's digests, which any others must match.
    rewards: tuple[RewardFile, ...] = ()
    founding_digests: Mapping[str, str] = field(default_factory=dict)

    def trainer(self, settings: Mapping[str, Any]) -> Trainer:
        """Builds a trainer that only samples, with `settings` applied after the user's changes."""
        manifest, local = with_settings(self.manifest, self.local, self.changes, self.rewards)
        if manifest.task.eval_data.startswith(FILE_LABEL) and local.eval_data is None:
            name = manifest.task.eval_data.removeprefix(FILE_LABEL)
            raise InputError(
                f"the held-out rows are in {name!r:.100}; name a copy with --set task.eval_data=FILE, "
                "or other rows with --eval-data"
            )
        if manifest.task.data.startswith(FILE_LABEL) and local.data is None and not manifest.task.examples:
            # Held-out rows of their own need no training rows, unless those supply the worked examples.
            local = replace(local, data=local.eval_data)
            manifest = manifest.changed({"task.eval_skips_seen": False})
        # Nothing is checked or trained.
        manifest = manifest.changed({"defenses": [], "grpo.kl": 0.0, **settings})
        trainer = build_trainer(manifest, replace(local, engine=None, precision=None, defenses=None))
        if not self.rewards:
            require_same_code(trainer.code, self.founding_digests)
        return trainer

    def score(self, trainer: Trainer, data_digest: str | None = None) -> HeldOutScore:
        """Scores the trainer's model.

        `data_digest` is that of the swarm's rows, which the local ones must match.
        """
        held_out, original = trainer.dataset.held_out, self._original_rows(trainer)
        other_rows = self.changes.keys() & FILES.keys()
        if original and not other_rows and data_digest not in (None, original.digest):
            raise InputError(
                "your data set differs from the swarm's; to score on other rows, use --eval-data"
            )
        if not held_out:
            raise InputError("this task has no held-out rows here; name a file of them with --eval-data")
        trained_on = {row.question for row in original.training} if original else None
        seen = None if trained_on is None else sum(row.question in trained_on for row in held_out)
        if seen:
            log.warning("%d of the %d prompts are also training rows", seen, len(held_out))
        log.info("sampling %d completions", len(held_out) * trainer.manifest.task.eval_samples)
        incremental = IncrementalEvaluation(trainer)
        evaluation = incremental.advance()
        assert evaluation, "there is no deadline"
        return HeldOutScore(
            **evaluation.model_dump(),
            standard_error=incremental.standard_error(),
            prompts=len(held_out),
            seen_in_training=seen,
            task=trainer.manifest.task.name,
        )

    def _original_rows(self, trainer: Trainer) -> Dataset | None:
        """Returns the rows as the swarm's own settings split them, or None if they are not at hand."""
        settings = self.manifest.task
        if settings.data.startswith(FILE_LABEL) and self.local.data is None:
            return None
        if trainer.manifest.task == settings:
            return trainer.dataset
        task = entry_points.build("task", settings.name, settings)
        return dataset_for(task, self.local.pinned(settings), self.local.data, None)


def score_round(history: History, round_number: int, scorer: Scorer) -> HeldOutScore:
    """Scores the weights that the home had after that round."""
    # First, so that a bad setting or file is named before the slow part.
    trainer = scorer.trainer({})
    local = with_reward_copies(scorer.manifest, scorer.local, scorer.rewards)
    trained = history.weights_at(round_number, local).learner
    with trainer.learner.borrowing(trained.weights()):
        score = scorer.score(trainer, history.genesis.digests.get(DATA_DIGEST))
    score.swarm_id, score.round = history.swarm.hex(), round_number
    score.weights_digest = trained.weights_digest().hex()
    return score


def score_model(
    name: str, own_base: str | None, scorer: Scorer, data_digest: str | None = None
) -> HeldOutScore:
    """Scores a folder, an adapter, or an embedded or hub model. `own_base` replaces an adapter's base."""
    own_folder = local_folder(name)
    folder = own_folder or named_folder(name)
    base = adapter_base(folder)
    revisions = dict(scorer.local.revisions)
    if base and HUB_COMMIT.fullmatch(revision := adapter_revision(folder) or ""):
        revisions[base] = revision
    if own_base and not base:
        raise InputError(f"--base is the base model of an adapter, and {name} is a whole model")
    if own_base:
        base = own_base
    elif base and base.startswith(FOLDER_LABEL):
        # An export names a local base model without its path, which a home may know.
        if not scorer.local.model:
            raise InputError(f"this adapter is for the model {base!r:.100}; name a copy with --base")
        base = scorer.local.model
    elif base and not own_folder:
        # A stranger's adapter does not get to name a path.
        base = str(named_folder(base, revisions.get(base)))
    scorer = replace(scorer, local=replace(scorer.local, model=base or name, revisions=revisions))
    settings: dict[str, Any] = {"lora.rank": 0}
    if scorer.manifest.arithmetic == "exact" and "arithmetic" not in scorer.changes:
        # Unlike the swarm's own model, this one may not be covered.
        settings |= {"arithmetic": "auto", "sampling.precision": "float32"}
    if base and not (folder / RECORD_FILE).exists():
        # Others' adapters may be of kinds that only peft can compute.
        settings |= {"arithmetic": "native"}
    trainer = scorer.trainer(settings)
    if base:
        load_adapters(trainer.model.network, folder)
        trainer.model.forget_weights()
    return scorer.score(trainer, data_digest).model_copy(update={"model": name})


def export_record(name: str) -> Record | None:
    """Returns the model's `dgrpo.json`, or None if it is not an export."""
    folder = local_folder(name) or named_folder(name)
    return read_stored(folder / RECORD_FILE, Record)
