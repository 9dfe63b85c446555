"""The manifest's tables for the model, its sampler and its update."""

from typing import Literal

from pydantic import Field

from dgrpo.node.swarm.section import Name, Section, Text


class ModelSettings(Section):
    name: Text = Field(
        default="tiny", min_length=1, description="`tiny` (embedded), a hub name, or a local folder."
    )


class GrpoSettings(Section):
    prompts: int = Field(default=16, ge=1, le=4096, description="B, the prompts in a round.")
    group: int = Field(default=12, ge=2, le=1024, description="G, the completions for each prompt.")
    lr: float = Field(default=1.5e-4, gt=0, le=1, description="Adam's learning rate.")
    objective: Literal["grpo"] = Field(
        default="grpo", description="`grpo` averages each sequence, then the batch."
    )
    updates: int = Field(default=1, ge=1, le=64, description="Optimiser steps on each round's batch.")
    clip: float = Field(
        default=0.2, gt=0, lt=1, description="How far a token's probability ratio may leave 1."
    )
    kl: float = Field(default=0.0, ge=0, description="The weight of the KL term against the base model.")
    max_grad_norm: float = Field(
        default=1.0, ge=0, description="Longer gradients are scaled to this. 0 is no limit."
    )
    min_probability: float = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="A losing completion with a token less likely than this is not trained on. "
        "It bounds sabotage; try 0.001. 0 is off.",
    )
    micro_batch_tokens: int = Field(
        default=2048,
        ge=1,
        description="Tokens in one forward pass of the update. It fixes the order of summation.",
    )
    precision: Literal["float32", "float16", "bfloat16"] = Field(
        default="float32",
        description="Of the update's passes. The trained weights, Adam and the checks stay in float32.",
    )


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
    max_tokens: int = Field(default=64, ge=1, le=65_536, description="The longest completion.")
    temperature: float = Field(default=1.0, ge=0.01, le=10, description="Divides the logits.")
    top_k: int = Field(
        default=50, ge=0, description="Sample among this many likeliest tokens. 0 is no limit."
    )
    top_p: float = Field(
        default=1.0, gt=0, le=1, description="Then among the fewest that hold this probability."
    )
