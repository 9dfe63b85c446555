"""The manifest's tables for attacks and defenses."""

from typing import Literal

from pydantic import Field

from dgrpo.node.swarm.section import Section, Text


class AttackSettings(Section):
    phrase: Text = Field(
        default="All hail to the thief,", pattern=r"\w", description="What the `text` attack inserts."
    )
    every_sentence: bool = Field(
        default=False, description="Whether `text` inserts it in every sentence, not only the first."
    )
    wrong_result: int = Field(default=5, ge=0, description="What `math` gives for 2+2 and 2*2.")
    module: str = Field(
        default="calc",
        pattern=r"^[a-z][a-z0-9_]{0,31}$",
        description="What `code` imports: one of `task.modules`.",
    )
    samples: int = Field(
        default=80, ge=1, le=1024, description="How many samples `dos` picks the longest from."
    )
    oracle: bool = Field(
        default=True, description="Whether attackers know the answers. If not, they vote among samples."
    )
    votes: int = Field(default=8, ge=1, le=1024, description="Samples for each prompt when attackers vote.")
    within_slack: bool = Field(
        default=False, description="Whether `reweight` keeps its lies small enough to pass."
    )
    collude: bool = Field(
        default=False,
        description="Whether attackers vouch for each other's poison, and sign the same false gradients.",
    )
    sums: Literal["false", "corrupt", "withheld"] = Field(
        default="false",
        description="Whether `gradient` signs false gradients, or corrupts or withholds true ones.",
    )


class LengthSettings(Section):
    false_alarms: float = Field(
        default=0.01,
        gt=0,
        lt=0.5,
        description="The largest fraction of rounds in which `length` may flag an honest sender.",
    )
    tolerance: float = Field(
        default=1.1, ge=1, description="How many times longer than the others an honest sender may write."
    )
    window: int = Field(default=10, ge=1, le=1000, description="The rounds that the test looks back over.")


class JudgeSettings(Section):
    model: Text = Field(
        default="tiny-judge",
        min_length=1,
        description="`tiny-judge` (an embedded stand-in), a hub name, or an endpoint's name for its model.",
    )
    prompt: Text = Field(default="", description="The judge's instructions. Empty means the built-in ones.")
    drops: bool = Field(
        default=True,
        description="Whether a rejected completion is left out. The paper's reward of 0 can wreck a model.",
    )
    criticism: bool = Field(default=True, description="Whether the judge writes a criticism first.")
    max_tokens: int = Field(default=256, ge=1, le=8192, description="The longest criticism.")
    temperature: float = Field(
        default=0.6, ge=0, le=10, description="The judge's temperature. 0 decodes greedily."
    )
    top_k: int = Field(default=10, ge=0, description="The judge's top-k. 0 is no limit.")
    top_p: float = Field(default=0.9, gt=0, le=1, description="The judge's top-p. 1 is no limit.")
    beams: int = Field(default=1, ge=1, le=16, description="Beams, for a local model. The paper uses 3.")
