"""A swarm's rules. Each field's description is its comment in `init` and its row in the manual."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from dgrpo.node.errors import InputError
from dgrpo.node.swarm.identity import checked_peer_id

MAX_MEMBERS = 256
MAX_ROUND_TOKENS = 4 * 2**20

Text = Annotated[str, Field(max_length=4096)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class ModelSettings(Section):
    name: Text = Field("tiny", min_length=1, description="`tiny` (embedded), a hub name, or a local folder.")


class TaskSettings(Section):
    name: Text = Field("arithmetic", description="An installed task, such as `arithmetic` or `gsm8k`.")
    data: Text = Field(
        "", description="A JSONL file of `question` and `answer` rows. Empty means the task's own data."
    )
    eval_data: Text = Field(
        "",
        description="A file of held-out rows. Empty means the task's own, or rows set aside from `data`.",
    )
    eval_size: int = Field(256, ge=1, le=100_000, description="Held-out prompts to measure on.")
    eval_samples: int = Field(4, ge=1, le=64, description="Completions sampled for each held-out prompt.")
    examples: int = Field(0, ge=0, le=4, description="Worked examples in a `gsm8k` prompt.")
    form_credit: float = Field(
        0.0, ge=0, lt=1, description="The reward for a wrong answer in the right form. The paper gives 0."
    )


class GrpoSettings(Section):
    prompts: int = Field(16, ge=1, le=4096, description="B, the prompts in a round.")
    group: int = Field(12, ge=2, le=1024, description="G, the completions for each prompt.")
    lr: float = Field(6e-4, gt=0, le=1, description="Adam's learning rate.")
    objective: Literal["grpo"] = Field("grpo", description="`grpo` averages each sequence, then the batch.")
    updates: int = Field(1, ge=1, le=64, description="Optimiser steps on each round's batch.")
    clip: float = Field(0.2, gt=0, lt=1, description="How far a token's probability ratio may leave 1.")
    kl: float = Field(0.0, ge=0, description="The weight of the KL term against the base model.")
    max_grad_norm: float = Field(1.0, ge=0, description="Longer gradients are scaled to this. 0 is no limit.")
    micro_batch_tokens: int = Field(
        2048, ge=1, description="Tokens in one forward pass of the update. It fixes the order of summation."
    )


class SamplingSettings(Section):
    max_tokens: int = Field(64, ge=1, le=65_536, description="The longest completion.")
    temperature: float = Field(1.0, ge=0.01, le=10, description="Divides the logits.")
    top_k: int = Field(50, ge=0, description="Sample among this many likeliest tokens. 0 is no limit.")
    top_p: float = Field(1.0, gt=0, le=1, description="Then among the fewest that hold this probability.")


class Manifest(Section):
    seed: int = Field(0, ge=0, lt=2**63, description="Fixes every round's prompts and sampling noise.")
    rounds: int = Field(
        40, ge=0, description="How long `swarm` and `lab` run. `start` runs until it is stopped."
    )
    topology: Literal["horizontal", "vertical"] = Field(
        "horizontal",
        description="`horizontal`: each member samples part of every group. `vertical`: whole groups.",
    )
    prompts: Literal["dealt", "chosen"] = Field(
        "dealt", description="`dealt`, or `chosen`: a member may swap its groups' rows (vertical only)."
    )
    defenses: list[Text] = Field([], max_length=16, description="The defenses that every member runs.")
    drills: bool = Field(False, description="Whether a member may run with `--attack`.")
    admission: Literal["invite", "allowlist", "open"] = Field(
        "invite", description="Who may join: `invite` holders, the `allowlist`, or anyone (`open`)."
    )
    allowlist: list[Annotated[str, AfterValidator(checked_peer_id)]] = Field(
        [], max_length=4096, description='The peer ids that `admission = "allowlist"` admits.'
    )
    min_members: int = Field(1, ge=1, le=MAX_MEMBERS, description="Round 1 waits for this many members.")
    grace: float = Field(
        30.0, gt=0, le=86_400, description="Seconds to wait for the rest once a quorum has contributed."
    )
    max_missed: int = Field(
        3, ge=1, description="A member that misses this many rounds in a row is dropped, and may rejoin."
    )
    slack: float = Field(
        0.0, ge=0, description="The rounding error, in logits, that a defense allows a peer's tokens."
    )
    model: ModelSettings = ModelSettings()
    task: TaskSettings = TaskSettings()
    grpo: GrpoSettings = GrpoSettings()
    sampling: SamplingSettings = SamplingSettings()

    @property
    def round_tokens(self) -> int:
        return self.grpo.prompts * self.grpo.group * self.sampling.max_tokens

    @model_validator(mode="after")
    def _settings_fit_together(self) -> Self:
        if self.prompts == "chosen" and self.topology != "vertical":
            raise ValueError('prompts = "chosen" needs topology = "vertical"')
        if self.round_tokens > MAX_ROUND_TOKENS:
            raise ValueError(
                f"grpo.prompts x grpo.group x sampling.max_tokens is {self.round_tokens:,}; "
                f"the limit is {MAX_ROUND_TOKENS:,}"
            )
        return self

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump())

    def changed(self, settings: Mapping[str, Any]) -> "Manifest":
        """A copy with these dotted keys set, or an InputError that names the first bad one."""
        merged = self.flat()
        for key in settings:
            if key not in merged:
                raise InputError(_unknown_key(key, list(merged)))
        nested: dict[str, Any] = {}
        for key, value in {**merged, **settings}.items():
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
        try:
            return Manifest.model_validate(nested)
        except ValidationError as error:
            raise InputError(_bad_value(error)) from None


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turn one level of tables into dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat.update({f"{key}.{name}": inner for name, inner in value.items()})
        else:
            flat[key] = value
    return flat


def _unknown_key(key: str, known: list[str]) -> str:
    same_name = [name for name in known if key.rpartition(".")[2] in name.split(".")]
    guesses = same_name or get_close_matches(key.lower(), known, n=1)
    return f"unknown manifest key {key!r}" + (f"; did you mean {guesses[0]}?" if guesses else "")


def _bad_value(error: ValidationError) -> str:
    first = error.errors()[0]
    cause = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:
        return cause
    key = ".".join(part for part in first["loc"] if isinstance(part, str))
    return f"bad value for {key}: {first['input']!r:.80} ({cause[0].lower()}{cause[1:]})"
