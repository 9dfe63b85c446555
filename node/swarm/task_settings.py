"""The manifest's `task` table."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from dgrpo.node.swarm.section import Name, Section, Text

CUSTOM = "custom"
AUTO = "auto"
# The reward from unit tests.
TESTS = "tests"
MAX_REWARD_FUNCTIONS = 16
# The other tasks that come with dgrpo have a prompt and a reward of their own, and read none of these.
CUSTOM_ONLY = ("instruction", "worked_examples", "answer_in", "marker", "reward", "match_case", "pattern")

FIXED_TASKS = ("arithmetic", "arithmetic-code", "code", "gsm8k")
# These compare a reply with the row's answer, and read no other column.
_ANSWER_REWARDS = ("number", "text", "choice", "pattern", "math")
# The rewards whose answers are usually written in another form than `tags`.
_USUAL_FORMS = {"math": "boxed", TESTS: "code"}

Label = Annotated[str, Field(min_length=1, max_length=200, pattern=r"\S")]


def as_labels(choices: object) -> object:
    """Return a list of choices with its integers as text, since people type numbers without quotes."""
    if not isinstance(choices, list):
        return choices
    return [str(each) if type(each) is int else each for each in choices]


class TaskSettings(Section):
    name: Name = Field(
        default="arithmetic",
        description="An installed task, such as `arithmetic` or `gsm8k`, or `custom` for your own `data`. "
        "`auto` is `custom` if there is `data`.",
    )
    data: Text = Field(
        default="",
        description="A data file, or `hub:OWNER/NAME[/SUBSET][:SPLIT][@REVISION]`. Empty means the task's "
        "own rows.",
    )
    eval_data: Text = Field(
        default="",
        description="Held-out rows, named like `data`. Empty means the task's own, or some of `data`.",
    )
    eval_skips_seen: bool = Field(
        default=True, description="Whether rows of `eval_data` that are also trained on are left out of it."
    )
    eval_size: int = Field(default=256, ge=1, le=100_000, description="Held-out prompts to measure on.")
    eval_samples: int = Field(
        default=4, ge=1, le=64, description="Completions sampled for each held-out prompt."
    )
    question_column: Label = Field(
        default=AUTO,
        description="The column of questions. `auto` finds it, and `a.b` is a field of `a`.",
    )
    answer_column: str = Field(
        default=AUTO,
        max_length=200,
        description="The column of right answers. `auto` finds it, and empty means none.",
    )
    decimal_mark: Literal["auto", "point", "comma"] = Field(
        default="auto",
        description="The decimal mark in a CSV file's answers. `auto` refuses any answer that is in doubt.",
    )
    reader_version: Literal[1, 2] = Field(
        default=2,
        description="Version 1 reads files as the first release did, without recognising layouts.",
    )
    skip_totals: bool = Field(
        default=True,
        description="Whether a spreadsheet's `Total` rows are left out.",
    )
    bad_rows: Literal["auto", "refuse", "skip"] = Field(
        default="auto",
        description="What to do with an unusable row. `auto` skips up to 1 in 20 of Parquet or hub data, "
        "and otherwise refuses the file.",
    )
    max_prompt_tokens: int = Field(
        default=0, ge=0, description="Rows whose prompts have more tokens are left out. 0 means no limit."
    )
    prompt: Text = Field(
        default="{question}",
        description="What is asked. `{NAME}` stands for a column of `data`, and `{{` for a brace.",
    )
    choices: Annotated[list[Label], BeforeValidator(as_labels)] = Field(
        default=list("ABCDEFGHIJ"),
        min_length=2,
        max_length=256,
        description="The labels of a question's options, which the `choice` reward chooses among.",
    )
    instruction: Text = Field(
        default=AUTO,
        description="The `custom` task's system message. `auto` asks for the form that `answer_in` names.",
    )
    examples: int = Field(
        default=0,
        ge=0,
        le=4,
        description="The number of worked examples in a prompt. The arithmetic tasks take none.",
    )
    worked_examples: list[Annotated[list[Text], Field(min_length=2, max_length=2)]] = Field(
        default=[],
        max_length=8,
        description='Replaces `examples` in `custom`: `[["a question", "its whole reply"], ...]`.',
    )
    answer_in: Literal["auto", "tags", "boxed", "marker", "last_line", "whole", "code"] = Field(
        default="auto",
        description="Where `custom` finds a completion's answer. `auto` is what a row's messages ask for, "
        "or else `boxed` with the `math` reward, `code` with `tests`, and otherwise `tags`.",
    )
    marker: Label = Field(
        default="Answer:", description='What precedes the answer, with `answer_in = "marker"`.'
    )
    reward: Name = Field(
        default="number",
        description="How `custom` scores an answer: `number`, `math`, `text`, `choice`, `pattern`, "
        "`tests` or a plug-in.",
    )
    reward_functions: list[Annotated[str, Field(max_length=64, pattern=r"^\w+$")]] = Field(
        default=[],
        max_length=MAX_REWARD_FUNCTIONS,
        description="The functions that score in place of `reward`. `--reward` sets them.",
    )
    reward_weights: list[Annotated[float, Field(allow_inf_nan=False)]] = Field(
        default=[],
        max_length=MAX_REWARD_FUNCTIONS,
        description="A weight for each of `reward_functions`, in their order. Empty means 1 for each.",
    )
    match_case: bool = Field(
        default=False, description="Whether letter case counts in the `text` and `pattern` rewards."
    )
    pattern: str = Field(
        default="",
        max_length=1000,
        description="The `pattern` reward's regular expression, in which `{answer}` stands for the row's. "
        "Empty means that each row's answer is the expression.",
    )
    modules: list[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,31}$")]] = Field(
        default=["calc"],
        max_length=8,
        description="Names under which a code task's sandbox supplies its inert arithmetic module.",
    )
    form_credit: float = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="The reward for a wrong answer in the right form.",
    )

    @property
    def form(self) -> str:
        """The form of a reply to a row that has no messages of its own."""
        return _USUAL_FORMS.get(self.reward, "tags") if self.answer_in == AUTO else self.answer_in

    @property
    def needs_answers(self) -> bool:
        """Whether each row must have an answer, unless `answer_column` is empty."""
        return not self.reward_functions and self.reward != TESTS

    @property
    def reads_columns(self) -> bool:
        """Whether the task or its reward could read any column of a row."""
        built_in = self.name in (CUSTOM, *FIXED_TASKS) and self.reward in _ANSWER_REWARDS
        return self.reader_version > 1 and (bool(self.reward_functions) or not built_in)


DEFAULT_TASK = TaskSettings()
