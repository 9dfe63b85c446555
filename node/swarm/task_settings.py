"""The manifest's `task` table."""

from typing import Annotated

from pydantic import Field

from dgrpo.node.swarm.section import Name, Section, Text


class TaskSettings(Section):
    name: Name = Field(
        default="arithmetic", description="An installed task, such as `arithmetic` or `gsm8k`."
    )
    data: Text = Field(
        default="",
        description="A JSONL file of `question` and `answer` rows. Empty means the task's own data.",
    )
    eval_data: Text = Field(
        default="",
        description="A file of held-out rows. Empty means the task's own, or rows set aside from `data`.",
    )
    eval_size: int = Field(default=256, ge=1, le=100_000, description="Held-out prompts to measure on.")
    eval_samples: int = Field(
        default=4, ge=1, le=64, description="Completions sampled for each held-out prompt."
    )
    examples: int = Field(default=0, ge=0, le=4, description="Worked examples in a `gsm8k` or `code` prompt.")
    modules: list[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,31}$")]] = Field(
        default=["calc"],
        max_length=8,
        description="Names under which a code task's sandbox supplies its inert arithmetic module.",
    )
    form_credit: float = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="The reward for a wrong answer in the right form. The paper gives 0.",
    )
