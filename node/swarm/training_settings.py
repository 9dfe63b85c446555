"""The manifest's tables for the model, its sampler and its update."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from dgrpo.node.swarm.section import Name, Section, Text

# DAPO's own clips are 0.2 and 0.28.
DAPO_HIGHER = 1.4
MAX_ARGUMENT_CHARS = 4096
# A round with more groups than this has several in each unit.
MOST_UNITS = 32


def _checked_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a template's arguments, provided that each can be written into it as a plain assignment."""
    for name, value in arguments.items():
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
            raise ValueError(f"{name!r:.70} is not the name of a variable")
        if not isinstance(value, int | str) or len(str(value)) > MAX_ARGUMENT_CHARS:
            raise ValueError(
                f"{name} must be true, false, an integer, or text of up to {MAX_ARGUMENT_CHARS:,} characters"
            )
    return arguments


class ModelSettings(Section):
    name: Text = Field(
        default="tiny",
        min_length=1,
        description="A hub name, a local folder, or the embedded `tiny` or `tiny-moe`.",
    )
    template_args: Annotated[dict[str, Any], AfterValidator(_checked_arguments)] = Field(
        default={},
        max_length=16,
        description="Arguments for the model's chat template, such as `{enable_thinking = false}`.",
    )
    follow_template: bool = Field(
        default=True,
        description="Whether stop tokens and the marks of thinking are taken from the chat template.",
    )
    trim_vocabulary: bool = Field(
        default=True,
        description="Whether embedding rows that have no token are removed.",
    )


class GrpoSettings(Section):
    prompts: int = Field(default=16, ge=1, le=4096, description="The prompts in a round.")
    group: int = Field(
        default=12, ge=2, le=1024, description="The completions for each prompt, which make a group."
    )
    lr: float = Field(default=1.5e-4, gt=0, le=1, description="Adam's learning rate, at its peak.")
    warmup_rounds: int = Field(
        default=0, ge=0, le=10**9, description="The rate rises to `lr` in equal steps over this many rounds."
    )
    schedule: Literal["constant", "linear", "cosine"] = Field(
        default="constant", description="How the rate falls after the warm-up."
    )
    decay_rounds: int = Field(
        default=0,
        ge=0,
        le=10**9,
        description="The last round of that fall. 0 means the `rounds` that the swarm was founded with.",
    )
    min_lr_ratio: float = Field(
        default=0.1, ge=0, le=1, description="The share of `lr` that the rate falls to, and then keeps."
    )
    objective: Literal["grpo", "dapo", "dr_grpo", "gspo"] = Field(
        default="grpo",
        description="`grpo` averages each completion, then the batch; `dapo` all tokens, with a higher upper "
        "clip; `dr_grpo` scales by neither length nor spread; `gspo` clips whole completions.",
    )
    updates: int = Field(default=1, ge=1, le=64, description="Optimiser steps on each round's batch.")
    clip: float = Field(
        default=0.2, gt=0, lt=1, description="How far a token's probability ratio may leave 1."
    )
    clip_high: float = Field(
        default=0.0,
        ge=0,
        le=10,
        description="How far that ratio may rise above 1. 0 means `clip`, or 1.4 x `clip` for `dapo`.",
    )
    sequence_clip: float = Field(
        default=3e-4, gt=0, lt=1, description="For `gspo`: how far a completion's ratio may fall below 1."
    )
    sequence_clip_high: float = Field(
        default=4e-4, gt=0, le=10, description="For `gspo`: how far a completion's ratio may rise above 1."
    )
    tis: float = Field(
        default=0.0,
        ge=0,
        le=100,
        description="Weight each token by the learner's probability over the sampler's, up to this cap; "
        "try 2. It turns on `sampling.logprobs`. 0 is off.",
    )
    kl: float = Field(default=0.0, ge=0, description="The weight of the KL term against the base model.")
    max_grad_norm: float = Field(
        default=1.0, ge=0, description="Longer gradients are scaled to this. 0 is no limit."
    )
    min_probability: float = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="A losing completion with a token less likely than this is not trained on. Try 0.001 "
        "against sabotage. 0 is off.",
    )
    mask_truncated: bool = Field(
        default=False,
        description="Whether completions that `sampling.max_tokens` cut off are left out of the loss. "
        "Their rewards still count in their group's advantages.",
    )
    micro_batch_tokens: int = Field(
        default=2048,
        ge=1,
        description="The tokens in one forward pass of the update.",
    )
    precision: Literal["float32", "float16", "bfloat16"] = Field(
        default="float32",
        description="The dtype of the update's passes. Half precision needs native arithmetic.",
    )

    @property
    def unit_size(self) -> int:
        """The groups in a unit, whose gradient exact arithmetic computes together."""
        return -(-self.prompts // MOST_UNITS)

    @property
    def units(self) -> int:
        return -(-self.prompts // self.unit_size)

    @property
    def upper_clip(self) -> float:
        """How far above 1 a token's probability ratio may rise."""
        return self.clip_high or self.clip * (DAPO_HIGHER if self.objective == "dapo" else 1)


class LoraSettings(Section):
    rank: int = Field(
        default=0, ge=0, le=256, description="Train adapters of this rank. 0 trains every weight."
    )
    alpha: int = Field(default=32, gt=0, le=4096, description="An adapter is scaled by alpha / rank.")
    targets: list[Name] = Field(
        default=[],
        max_length=16,
        description="The layers to adapt, such as `q_proj`. Empty means every linear one but the head.",
    )


class SamplingSettings(Section):
    max_tokens: int = Field(default=64, ge=1, le=65_536, description="The longest completion, in tokens.")
    temperature: float = Field(default=1.0, ge=0.01, le=10, description="Divides the logits.")
    top_k: int = Field(
        default=50, ge=0, description="Sample among this many likeliest tokens. 0 is no limit."
    )
    top_p: float = Field(
        default=1.0, gt=0, le=1, description="Of those, sample among the fewest that hold this probability."
    )
    precision: Literal["float32", "float16", "bfloat16"] = Field(
        default="float32",
        description="The sampler's dtype, unless a member gives `--precision`. "
        "Half precision makes `auto` arithmetic native.",
    )
    logprobs: bool = Field(
        default=False,
        description="Whether members send the sampler's log-probabilities, to compare with the learner's.",
    )


class ProbeSettings(Section):
    delta: float = Field(
        default=1.0,
        ge=0,
        le=100,
        description="A drill: the weight of tokens less likely than `threshold`. 1 is off.",
    )
    threshold: float = Field(
        default=0.1, gt=0, le=1, description="The probability under which `delta` applies."
    )
    noise: float = Field(
        default=0.0,
        ge=0,
        le=100,
        description="A drill: the spread of random token weights around 1. 0 is off.",
    )

    @property
    def is_on(self) -> bool:
        return self.delta != 1 or self.noise > 0


class AlarmSettings(Section):
    action: Literal["warn", "halt", "off"] = Field(
        default="warn",
        description="What to do when J, the bias in the tokens' weights, rises steadily.",
    )
    window: int = Field(
        default=30, ge=10, le=10_000, description="The rounds that the alarm looks back over."
    )
    threshold: float = Field(
        default=0.6,
        gt=0,
        le=1,
        description="The correlation of J with the round number that raises the alarm.",
    )
    min_rise: float = Field(
        default=0.001,
        ge=0,
        description="The least that J must also rise over the window, for each of a round's tokens.",
    )
