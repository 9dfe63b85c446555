"""Describes an export, in a record for `eval` and a model card for people.

A manifest is a peer's text. In the card it appears only inside code blocks, as Python literals or escaped,
so it holds no line break and cannot end its block.
"""

from collections.abc import Mapping
from typing import Any, Literal

from huggingface_hub import ModelCardData
from pydantic import BaseModel

from dgrpo.node.escaping import escaped
from dgrpo.node.metrics.measures import Evaluation
from dgrpo.node.policy.model.source import EMBEDDED
from dgrpo.node.swarm.task_settings import CUSTOM
from dgrpo.node.tasks.task import Chat

RECORD_FILE = "dgrpo.json"
BASE_PLACEHOLDER = "BASE_MODEL_FOLDER"

_RULES = (
    "model.name",
    "defenses",
    "heterogeneous",
    "arithmetic",
    "slack",
    "drills",
    "task.name",
    "task.data",
)
_CUSTOM_RULES = ("task.prompt", "task.answer_in", "task.reward")


class Amended(BaseModel):
    # The first round that went by it.
    round: int
    text: str


class Record(BaseModel):
    """The contents of an export's `dgrpo.json`. The field names are those of the JSON."""

    version: Literal[1] = 1
    swarm_id: str
    round: int
    # The digest that `status` shows, which is of the trainable tensors before any merging.
    weights_digest: str
    # False if training the rounds again gave other bits than the node had.
    exact: bool
    adapter: bool
    # For a fork: the swarm and round that it began on.
    forked_from: tuple[str, int] | None
    halted_at: int | None
    data_digest: str
    # The measurements of round 0 and of this round.
    before: Evaluation | None
    held_out: Evaluation | None
    # The manifest's dotted keys in this round, with this member's own model and defenses.
    settings: dict[str, Any]
    # Whether this round was taken because `held_out` was the highest.
    chosen_by_held_out: bool = False
    # The founder's amendments up to this round, and the first values of the settings that they changed.
    amendments: list[Amended] = []
    founding_settings: dict[str, Any] = {}
    # Whether it may hold rows of the data and local paths.
    private: bool = False
    # The files that `export` wrote, which are the only ones to push.
    files: list[str] = []


def shows_rows(settings: Mapping[str, Any]) -> bool:
    """Returns whether the task's prompts have rows of its data as worked examples."""
    is_custom = settings["task.name"] == CUSTOM
    return is_custom and settings["task.examples"] > 0 and not settings["task.worked_examples"]


def model_card(record: Record, chat: Chat, *, on_hub: bool, templated: bool, private: bool = False) -> str:
    """Returns the export's README. `chat` is a sample prompt, and `on_hub` is whether the base model is.

    `private` is whether the export has the data's worked examples and the base model's path.
    """
    needs_base = record.adapter and not on_hub and not private
    base, lora = record.settings["model.name"], record.settings["lora.rank"]
    header = ModelCardData(
        base_model=base if on_hub else None,
        library_name="peft" if record.adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["dgrpo", "grpo", *["lora"] * record.adapter],
        dgrpo=record.model_dump(include={"swarm_id", "round", "weights_digest"}),
    )
    form = "LoRA adapter" if record.adapter else "merged LoRA model" if lora else "model"
    training = [key for key in record.settings if key.startswith(("grpo.", "lora.") if lora else "grpo.")]
    scoring: tuple[str, ...] = _CUSTOM_RULES if record.settings["task.name"] == CUSTOM else ()
    if record.settings.get("task.reward_functions"):
        scoring = (*scoring[:1], "task.reward_functions", "task.reward_weights")
    paragraphs = [
        f"---\n{header.to_yaml()}\n---",
        f"# Round {record.round} of dgrpo swarm {record.swarm_id:.8}",
        f"This {form} was post-trained with GRPO by a dgrpo swarm. Its base model's licence applies.",
        "\n".join(f"- {fact}" for fact in _facts(record)),
        *_choice_note(record),
        *_cautions(record),
        "## Use",
        "The generation config has the swarm's sampling settings, and the prompt below is the task's.",
        *([] if private else _examples_note(record)),
        *_base_note(record, on_hub, private),
        _code(_usage(record, chat, templated, needs_base)),
        "## Training",
        f"`{RECORD_FILE}` has every setting, and `dgrpo-node eval --model FOLDER` measures with them. "
        "It needs any local files of the swarm's, as `--data` and `--reward`.",
        _code(
            [
                f"{key} = {record.settings[key]!r}"
                for key in (*_RULES, *scoring, "sampling.max_tokens", *training)
            ]
        ),
        *_amendments(record),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _facts(record: Record) -> list[str]:
    facts = [
        f"Swarm: `{record.swarm_id}`",
        f"Round: {record.round}",
        f"Weights digest: `{record.weights_digest}`, of the trained tensors as the node holds them",
        f"Held-out reward: {_reward(record.held_out)}",
    ]
    if record.round:
        facts.append(f"Held-out reward at round 0: {_reward(record.before)}")
    if record.forked_from:
        facts.append(f"Forked from round {record.forked_from[1]} of swarm `{record.forked_from[0]}`")
    return facts


def _reward(measured: Evaluation | None) -> str:
    if measured is None or measured.reward is None:
        return "not measured"
    return f"{measured.reward:.3f}, over {measured.completions:,} completions"


def _choice_note(record: Record) -> list[str]:
    if not record.chosen_by_held_out:
        return []
    return [
        "The held-out reward also chose this checkpoint, as the best of those that were measured, so it is "
        "likely to be a little too high. For an unbiased figure, score other rows with "
        "`dgrpo-node eval --model FOLDER --eval-data FILE`."
    ]


def _amendments(record: Record) -> list[str]:
    if not record.amendments:
        return []
    began = ", ".join(f"{key} = {value!r}" for key, value in record.founding_settings.items())
    changes = [f"after round {each.round - 1}: {each.text}" for each in record.amendments]
    return [
        "## Amendments",
        "The settings above are those of this round. The founder changed the swarm as it ran:",
        _code([*([f"at the start: {began}"] if began else []), *map(escaped, changes)], "text"),
    ]


def _cautions(record: Record) -> list[str]:
    halted = record.halted_at is not None and record.round > record.halted_at
    cautions = {
        "The swarm allowed drills, so a member may have attacked it on purpose.": record.settings["drills"],
        "It was trained with no defense against poisoning.": not record.settings["defenses"],
        f"The swarm halted on an alarm, and its last good round was {record.halted_at}.": halted,
        "These weights were rebuilt from the ledger, and are not bit for bit the node's.": not record.exact,
    }
    return [f"**{caution}**" for caution, holds in cautions.items() if holds]


def _examples_note(record: Record) -> list[str]:
    if not shows_rows(record.settings):
        return []
    return [
        "In training, the first rows of the data came before it as worked examples. They are left out here."
    ]


def _base_note(record: Record, on_hub: bool, private: bool) -> list[str]:
    if not record.adapter or on_hub:
        return []
    embedded = record.settings["model.name"] in EMBEDDED
    source = "The base model is part of dgrpo." if embedded else "The base model is a local folder."
    if private:
        return [f"{source} On another machine, put its path in `adapter_config.json`."]
    return [source if embedded else f"{source} Put the path of your copy in place of `{BASE_PLACEHOLDER}`."]


def _usage(record: Record, chat: Chat, templated: bool, needs_base: bool) -> list[str]:
    if needs_base:
        embedded = (name := record.settings["model.name"]) in EMBEDDED
        loading = [
            *["from importlib.resources import files", ""] * embedded,
            "from peft import PeftModel",
            "from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig",
            "",
            f'base = files("dgrpo.node.models") / "{name}"' if embedded else f'base = "{BASE_PLACEHOLDER}"',
            'model = AutoModelForCausalLM.from_pretrained(base, dtype="float32")',
            'model.generation_config = GenerationConfig.from_pretrained(".")',
            'model = PeftModel.from_pretrained(model, ".")',
        ]
    elif record.adapter:
        loading = [
            "from peft import AutoPeftModelForCausalLM",
            "from transformers import AutoTokenizer, GenerationConfig",
            "",
            'model = AutoPeftModelForCausalLM.from_pretrained(".", dtype="float32")',
            'model.base_model.model.generation_config = GenerationConfig.from_pretrained(".")',
        ]
    else:
        loading = [
            "from transformers import AutoModelForCausalLM, AutoTokenizer",
            "",
            'model = AutoModelForCausalLM.from_pretrained(".")',
        ]
    encoding = (
        'tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")'
        if templated
        else r"""tokenizer("".join(turn["content"] + "\n" for turn in chat), return_tensors="pt")"""
    )
    return [
        "# Run in this folder, or put its path or its name on the hub in place of the dot.",
        *loading,
        'tokenizer = AutoTokenizer.from_pretrained(".")',
        "chat = [",
        *(f"    {turn!r}," for turn in chat),
        "]",
        f"inputs = {encoding}",
        'tokens = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]',
        "print(tokenizer.decode(tokens, skip_special_tokens=True))",
    ]


def _code(lines: list[str], language: str = "python") -> str:
    return "\n".join([f"```{language}", *lines, "```"])
