"""Writes one round's weights as a Hugging Face folder."""

import copy
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError
from transformers import GenerationConfig

from dgrpo.node import entry_points
from dgrpo.node.config.local import FOLDER_LABEL, Local
from dgrpo.node.errors import Halt, InputError, first_line
from dgrpo.node.history.model_card import RECORD_FILE, Amended, Record, model_card, shows_rows
from dgrpo.node.history.rounds import History, Weights
from dgrpo.node.history.scoring import Scorer
from dgrpo.node.metrics.measures import Evaluation
from dgrpo.node.policy.model.fitting import with_examples
from dgrpo.node.policy.model.lora import merge_adapters, save_adapters
from dgrpo.node.policy.model.model import Model
from dgrpo.node.policy.model.padding import padded_ids
from dgrpo.node.policy.model.source import EMBEDDED, local_folder
from dgrpo.node.protocol.membership.genesis import DATA_DIGEST
from dgrpo.node.round.assembly import model_folder
from dgrpo.node.store.files import FREE_SPACE, make_folder, move_durably, naming_errors, sync
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.swarm.task_settings import TaskSettings
from dgrpo.node.tasks.dataset import dataset_for
from dgrpo.node.tasks.rows import read_rows
from dgrpo.node.tasks.task import Chat, Row, Task

log = logging.getLogger(__name__)

PLACEHOLDER = "YOUR QUESTION"


@dataclass(frozen=True)
class Wanted:
    round: int
    # Whether its held-out reward chose it.
    is_best: bool
    # Whether the latest stored round will do, if this one cannot be trained again.
    or_stored: bool
    adapter: bool
    # Only then does the export hold rows of the data or this machine's paths.
    private: bool
    # Whether to measure a round that the node has not.
    evaluate: bool


def write_export(folder: Path, history: History, wanted: Wanted, local: Local) -> Record:
    """Writes the round's model, or only its adapter, with a model card. Returns the export's record."""
    adapter, private = wanted.adapter, wanted.private
    manifest, local = history.genesis.manifest, local.with_revisions_of(history.genesis)
    if adapter and not manifest.lora.rank:
        raise InputError("--adapter: this swarm trains every weight (lora.rank = 0), so there is no adapter")
    with _filling(folder) as draft:
        weights = history.weights_at(wanted.round, local, or_stored=wanted.or_stored)
        model, base = weights.learner.model, local.model or manifest.model.name
        own_folder = local_folder(local.model) if local.model else None
        label = FOLDER_LABEL + own_folder.name if own_folder else base
        record = _record(history, weights, local, label, wanted)
        if wanted.evaluate and not record.held_out:
            record.held_out = _measured(history, weights, local)
        network, tokenizer = model.network, model.tokenizer
        generation = _generation_config(history.manifest_of(weights.round), model)
        if adapter:
            named = str(EMBEDDED.get(base, base)) if private else label
            save_adapters(network, draft, named, local.revisions.get(base))
            # An adapter is loaded onto the base model as that was published.
            generation.suppress_tokens = list(padded_ids(model_folder(manifest, local), model)) or None
        else:
            if manifest.lora.rank:
                merge_adapters(network, model.exact.transformer.merge if model.exact else None)
            network.generation_config = generation
            network.save_pretrained(draft)
        generation.save_pretrained(draft)
        chat = _sample_chat(manifest, local, private=private)
        _save_tokenizer(with_examples(model, manifest, chat), draft)
        on_hub = not own_folder and base not in EMBEDDED
        card = model_card(
            record, chat, on_hub=on_hub, templated=bool(tokenizer.chat_template), private=private
        )
        (draft / "README.md").write_text(card, encoding="utf-8")
        written = [path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file()]
        record.files = sorted([*written, RECORD_FILE])
        (draft / RECORD_FILE).write_text(record.model_dump_json(indent=1), encoding="utf-8")
        for path in draft.glob("*.safetensors"):
            # The library makes them private, whatever the umask.
            shutil.copymode(draft / RECORD_FILE, path)
    return record


def _record(history: History, weights: Weights, local: Local, base: str, wanted: Wanted) -> Record:
    origin, manifest, chosen = (
        history.genesis.origin,
        history.manifest_of(weights.round),
        history.remembered.defenses,
    )
    defenses = chosen if manifest.heterogeneous and chosen is not None else manifest.defenses
    # The allowlist names people's keys, and an export is made to be passed on.
    own = {"model.name": base, "defenses": list(defenses), "allowlist": []}
    task, amendments = local.pinned(manifest.task), history.amendments.in_round(weights.round)
    own |= {"task.data": task.data, "task.eval_data": task.eval_data}
    return Record(
        swarm_id=history.swarm.hex(),
        round=weights.round,
        weights_digest=weights.learner.weights_digest().hex(),
        exact=history.recorded(weights),
        adapter=wanted.adapter,
        forked_from=(origin.swarm.hex(), origin.round) if origin else None,
        halted_at=history.halted_at,
        data_digest=history.genesis.digests.get(DATA_DIGEST, ""),
        before=history.held_out.get(0),
        held_out=history.held_out.get(weights.round),
        settings=manifest.flat() | own,
        chosen_by_held_out=wanted.is_best and weights.round == wanted.round,
        amendments=[
            # A peer's name comes from its key.
            Amended(
                round=each.round + 1, text="remove a member" if each.amendment.remove else each.amendment.text
            )
            for each in amendments.agreed
        ],
        founding_settings={key: history.genesis.manifest.flat()[key] for key in amendments.settings},
        private=wanted.private,
    )


def _measured(history: History, weights: Weights, local: Local) -> Evaluation | None:
    """Measures the weights as the node would have. If that fails, it warns, since an export needs no data."""
    log.info("the node has not measured round %d, so that is done now; --no-evaluate skips it", weights.round)
    digests = history.genesis.digests
    scorer = Scorer(history.manifest_of(weights.round), local, {}, founding_digests=digests)
    try:
        trainer = scorer.trainer({})
        with trainer.learner.borrowing(weights.learner.weights()):
            score = scorer.score(trainer, digests.get(DATA_DIGEST))
    # A plug-in or a full device may raise anything.
    except Exception as error:
        log.warning(
            "the card has no held-out reward, which `eval --model FOLDER` can measure: %s", first_line(error)
        )
        return None
    return Evaluation(**score.model_dump(include=set(Evaluation.model_fields)))


def _sample_chat(manifest: Manifest, local: Local, *, private: bool) -> Chat:
    """Returns the task's prompt for a placeholder. A missing plug-in is a warning.

    What comes from the data, which is worked examples and a row's system message, is in it only if `private`.
    """
    question = manifest.task.prompt.replace("{question}", PLACEHOLDER)
    try:
        task: Task = entry_points.build("task", manifest.task.name, manifest.task)
        if private and shows_rows(manifest.flat()):
            dataset_for(task, local.pinned(manifest.task), local.data, None)
        own = _first_messages(manifest.task, local)
        system = [turn for turn in own[:1] if private and turn["role"] == "system"]
        messages = [*system, {"role": "user", "content": question}] if own else None
        return task.prompt(Row.of(question, "", messages=messages))
    except Exception as error:
        log.warning("the card has a plain prompt, since the task gives none here: %s", first_line(error))
        return [{"role": "user", "content": question}]


def _first_messages(settings: TaskSettings, local: Local) -> Chat:
    """Returns the first row's messages, if it has any and its file is at hand. An export needs no data."""
    if not local.data or settings.reader_version == 1:
        return []
    try:
        return read_rows(local.data, settings=settings)[0].messages or []
    except InputError:
        return []


def _save_tokenizer(model: Model, folder: Path) -> None:
    """Saves the tokenizer with the chat template as it was adapted, so that it gives the swarm's prompts."""
    tokenizer = copy.copy(model.tokenizer)
    if model.template and model.template.source != tokenizer.get_chat_template():
        tokenizer.chat_template = model.template.source
    tokenizer.save_pretrained(folder)


def _generation_config(manifest: Manifest, model: Model) -> GenerationConfig:
    """Returns the swarm's sampling settings, and none of the base model's, such as a repetition penalty."""
    sampling = manifest.sampling
    padding = model.tokenizer.pad_token_id
    return GenerationConfig(
        do_sample=True,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        max_new_tokens=sampling.max_tokens,
        bos_token_id=model.network.generation_config.bos_token_id,
        eos_token_id=list(model.stop_tokens),
        pad_token_id=model.stop_tokens[0] if padding is None else padding,
    )


def require_empty(folder: Path, besides: Path | None = None) -> None:
    """Raises unless the folder is new, or holds nothing but `besides`."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; name a new or empty folder")
    if held := sorted(each.name for each in folder.glob("*") if each != besides):
        raise InputError(f"{folder} is not empty (it holds {held[0]}); name a new or empty folder")


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Yields a draft folder, whose files reach `folder` only once all of them are written."""
    # One that exists may be a mount point or the working directory, so it is filled, not replaced.
    beside = next(each for each in (folder, *folder.parents) if each.exists())
    try:
        with naming_errors(folder), TemporaryDirectory(prefix=".dgrpo-export-", dir=beside) as scratch:
            draft = Path(scratch) / "draft"
            draft.mkdir()
            yield draft
            require_empty(folder, besides=Path(scratch))
            if beside == folder:
                for path in draft.iterdir():
                    move_durably(path, folder / path.name)
            else:
                for path in draft.iterdir():
                    sync(path)
                make_folder(folder.parent, 0o777)
                move_durably(draft, folder)
    except SafetensorError as error:
        raise Halt(f"cannot write {folder}: {error}; {FREE_SPACE}") from None
