"""A swarm's rules. Each field's description is its comment in `init` and its entry in the manual."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from dgrpo.node.errors import InputError
from dgrpo.node.swarm.drill_settings import AttackSettings, JudgeSettings, LengthSettings
from dgrpo.node.swarm.identity import checked_peer_id
from dgrpo.node.swarm.section import Name, Section
from dgrpo.node.swarm.task_settings import TaskSettings
from dgrpo.node.swarm.training_settings import (
    MOST_UNITS,
    AlarmSettings,
    GrpoSettings,
    LoraSettings,
    ModelSettings,
    ProbeSettings,
    SamplingSettings,
)
from dgrpo.node.swarm.trl_names import advice_for

MAX_MEMBERS = 256
MAX_SLOTS = 8192
MAX_ROUND_TOKENS = 4 * 2**20
SEED_DEFENSE = "seed"
# The only values that these settings can have in exact arithmetic.
NOT_NATIVE: dict[str, Any] = {"slack": 0, "grpo.precision": "float32"}
# The settings whose defaults have changed since a release, with the values that its swarms go by.
EARLIER_DEFAULTS: dict[str, Any] = {
    "shares": "equal",
    "judge.drops": False,
    "model.follow_template": False,
    "model.trim_vocabulary": False,
    "task.reader_version": 1,
    "task.question_column": "question",
    "task.answer_column": "answer",
    "task.answer_in": "tags",
    "task.skip_totals": False,
    "task.eval_skips_seen": False,
}


class Manifest(Section):
    seed: int = Field(
        default=0, ge=0, lt=2**63, description="Fixes every round's prompts and sampling noise."
    )
    rounds: int = Field(
        default=30,
        ge=0,
        description="The rounds that `swarm` and `lab` run. `start` runs until it is stopped.",
    )
    topology: Literal["horizontal", "vertical"] = Field(
        default="horizontal",
        description="`horizontal` gives each member part of every group of completions, and `vertical` "
        "whole groups.",
    )
    prompts: Literal["dealt", "chosen"] = Field(
        default="dealt",
        description="Whether data rows are dealt to members, or chosen by them. `chosen` needs the vertical "
        "topology.",
    )
    shares: Literal["auto", "equal", "speed"] = Field(
        default="auto",
        description="Whether members get equal work, or work by their speed. `auto` goes by speed where "
        "that is safe.",
    )
    max_share: float = Field(
        default=1.25,
        ge=1,
        le=MAX_MEMBERS,
        description="With slack or without the `seed` defense, a member gets at most this many equal shares.",
    )
    defenses: list[Name] = Field(
        default=[SEED_DEFENSE],
        max_length=8,
        description="The defenses that every member runs. `seed` needs one model for all.",
    )
    heterogeneous: bool = Field(default=False, description="Whether members may train different models.")
    drills: bool = Field(default=False, description="Whether a member may run with `--attack`.")
    replicas: Literal["auto", "all"] | Annotated[int, Field(ge=1, le=MAX_MEMBERS, strict=True)] = Field(
        default="auto",
        description="How many members check and compute each piece of the update. `auto` is one more than "
        "may lie, and at least 2.",
    )
    max_pieces: int = Field(
        default=8,
        ge=1,
        le=MOST_UNITS,
        description="The most pieces in an update. More keep more members busy, and cost more traffic.",
    )
    spot_check_every: int = Field(
        default=20,
        ge=1,
        description="Once in this many rounds, each member secretly recomputes a piece of the update.",
    )
    admission: Literal["invite", "allowlist", "open"] = Field(default="invite", description="Who may join.")
    inviters: Literal["founder", "members"] = Field(
        default="founder",
        description="Who may invite, and so could fill the swarm with its own keys.",
    )
    allowlist: list[Annotated[str, AfterValidator(checked_peer_id)]] = Field(
        default=[], max_length=4096, description='The peer ids that `admission = "allowlist"` admits.'
    )
    min_members: int = Field(
        default=1, ge=1, le=MAX_MEMBERS, description="Round 1 waits for this many members."
    )
    grace: float = Field(
        default=30.0,
        gt=0,
        le=86_400,
        description="Seconds to wait for slow members once a quorum has delivered.",
    )
    max_missed: int = Field(
        default=3,
        ge=1,
        description="A member that misses this many rounds close together is dropped, and may rejoin.",
    )
    max_strikes: int = Field(
        default=3, ge=1, description="A member caught cheating in this many rounds is evicted for good."
    )
    strike_rounds: int = Field(
        default=100, ge=1, le=100_000, description="A strike lapses after this many rounds."
    )
    arithmetic: Literal["auto", "exact", "native"] = Field(
        default="auto",
        description="`exact` gives the same bits on any machine, and `native` only on like ones. `auto` is "
        "exact where it can be.",
    )
    slack: float = Field(
        default=0.0,
        ge=0,
        description="In native arithmetic, the error in logits that a check allows. See `calibrate`.",
    )
    check_logprobs: bool = Field(
        default=True,
        description="Whether the `seed` defense also checks claimed log-probabilities.",
    )
    snapshot_every: int = Field(
        default=50,
        ge=2,
        description="Rounds between the snapshots that joiners start from.",
    )
    anchor_steps: float = Field(
        default=0.1,
        gt=0,
        description="With slack, how far a member's weights may be moved to end drift, in learning rates "
        "(RMS).",
    )
    model: ModelSettings = ModelSettings()
    task: TaskSettings = TaskSettings()
    grpo: GrpoSettings = GrpoSettings()
    lora: LoraSettings = LoraSettings()
    sampling: SamplingSettings = SamplingSettings()
    alarm: AlarmSettings = AlarmSettings()
    probe: ProbeSettings = ProbeSettings()
    attack: AttackSettings = AttackSettings()
    judge: JudgeSettings = JudgeSettings()
    length: LengthSettings = LengthSettings()

    @property
    def slots(self) -> int:
        """The number of completions in a round."""
        return self.grpo.prompts * self.grpo.group

    @property
    def decay_end(self) -> int:
        """The last round in which the learning rate falls."""
        return self.grpo.decay_rounds or self.rounds

    @property
    def native_settings(self) -> dict[str, Any]:
        """The settings whose values need native arithmetic, by dotted key."""
        own = {"slack": self.slack, "grpo.precision": self.grpo.precision}
        return {key: value for key, value in own.items() if value != NOT_NATIVE[key]}

    @property
    def allows_exact(self) -> bool:
        """Whether the swarm uses exact arithmetic, provided that it covers the model."""
        needs_native = self.native_settings or self.sampling.precision != "float32"
        return self.arithmetic == "exact" or (self.arithmetic == "auto" and not needs_native)

    @property
    def checks_seeds(self) -> bool:
        """Whether the seed defense is on. If so, a missing or refused share is refilled by another member."""
        return SEED_DEFENSE in self.defenses and not self.heterogeneous

    @property
    def deals_by_speed(self) -> bool:
        if self.shares == "auto":
            return self.checks_seeds and self.allows_exact and not self.drills
        return self.shares == "speed"

    @property
    def samples_exactly(self) -> bool:
        """Whether accepted completions and their log-probabilities are exactly the learner's own."""
        return self.checks_seeds and self.check_logprobs and not self.slack

    @property
    def measures_drift(self) -> bool:
        """Whether members compare their weights for drift. Slack says that their hardware may be unlike."""
        return self.slack > 0 and not self.heterogeneous

    @model_validator(mode="after")
    def _settings_fit_together(self) -> Self:
        if self.prompts == "chosen" and self.topology != "vertical":
            raise ValueError('prompts = "chosen" needs topology = "vertical"')
        if self.arithmetic == "exact" and (found := self.native_settings):
            undoing = " ".join(f"--set {key}={NOT_NATIVE[key]}" for key in found)
            named = " or ".join(f"{key} = {value}" for key, value in found.items())
            raise ValueError(
                f'exact arithmetic takes no {named}; add {undoing}, or set arithmetic = "native"'
            )
        if self.max_strikes > self.strike_rounds:
            raise ValueError("max_strikes is over strike_rounds, so nobody could be evicted")
        if self.grpo.schedule != "constant" and 0 < self.decay_end <= self.grpo.warmup_rounds:
            raise ValueError(
                f"grpo.warmup_rounds leaves no round for the {self.grpo.schedule} schedule, "
                f"which ends at round {self.decay_end}; raise grpo.decay_rounds"
            )
        if len(set(functions := self.task.reward_functions)) < len(functions):
            raise ValueError(
                "task.reward_functions names a function twice; weigh it with task.reward_weights"
            )
        if functions and len(self.task.reward_weights) not in (0, len(functions)):
            raise ValueError(f"task.reward_weights needs one weight for each of {', '.join(functions)}")
        if self.heterogeneous and self.task.max_prompt_tokens:
            raise ValueError(
                "task.max_prompt_tokens would leave out other rows for each model of a heterogeneous swarm"
            )
        if 0 < self.grpo.tis < 1:
            raise ValueError("grpo.tis is a cap of at least 1, or 0 for none")
        if self.grpo.tis and not self.sampling.logprobs:
            raise ValueError("grpo.tis needs sampling.logprobs = true")
        if self.sampling.logprobs and self.heterogeneous:
            raise ValueError(
                "grpo.tis and sampling.logprobs need one model for all, not heterogeneous = true"
            )
        if self.probe.is_on and not self.drills:
            raise ValueError("probe.delta and probe.noise distort training, so they need drills = true")
        if self.alarm.action == "halt" and self.alarm.window > self.snapshot_every:
            raise ValueError("alarm.window is over snapshot_every, so a halt might find no good snapshot")
        if self.slots > MAX_SLOTS:
            raise ValueError(f"grpo.prompts x grpo.group is {self.slots:,}; the limit is {MAX_SLOTS:,}")
        if (tokens := self.slots * self.sampling.max_tokens) > MAX_ROUND_TOKENS:
            raise ValueError(
                f"grpo.prompts x grpo.group x sampling.max_tokens is {tokens:,}; "
                f"the limit is {MAX_ROUND_TOKENS:,}"
            )
        return self

    def flat(self) -> dict[str, Any]:
        """Return every setting by its dotted key."""
        return flatten(self.model_dump())

    def changed(self, settings: Mapping[str, Any]) -> "Manifest":
        """Return a copy with these dotted keys set, or raise an InputError that names the first bad one."""
        _require_keys(settings)
        nested: dict[str, Any] = {}
        merged = {**self.flat(), **settings}
        if merged["grpo.tis"]:
            merged["sampling.logprobs"] = True
        for key, value in merged.items():
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
        try:
            return Manifest.model_validate(nested)
        except ValidationError as error:
            raise InputError(bad_value(error)) from None


def stored_manifest(settings: Mapping[str, Any]) -> Manifest:
    """Return the manifest of a founded swarm. One that names no arithmetic is native."""
    return Manifest().changed({"arithmetic": "native", **EARLIER_DEFAULTS, **settings})


def require_valid(settings: Mapping[str, Any]) -> None:
    """Check keys and values one by one, for when the rest of the manifest is not known yet."""
    # A vertical topology and the smallest round fit any other setting.
    permissive = {"topology": "vertical", "grpo.prompts": 1, "grpo.group": 2, "sampling.max_tokens": 1}
    permissive |= {"max_strikes": 1, "strike_rounds": 100_000}
    permissive |= {"drills": True, "alarm.window": 10}
    for key, value in settings.items():
        Manifest().changed({**permissive, key: value})


def _require_keys(keys: Iterable[str]) -> None:
    known = list(Manifest().flat())
    for key in keys:
        if key not in known:
            raise InputError(_unknown_key(key, known))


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
    if advice := advice_for(key):
        return f"unknown manifest key {key!r}; {advice}"
    same_name = [name for name in known if key.rpartition(".")[2] in name.split(".")]
    guesses = same_name or get_close_matches(key.lower(), known, n=1)
    return f"unknown manifest key {key!r}" + (f"; did you mean {guesses[0]}?" if guesses else "")


def bad_value(error: ValidationError) -> str:
    """Describe a validation error's first problem in one line, with its key and value."""
    first = error.errors()[0]
    cause = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:
        return cause
    key = ".".join(part for part in first["loc"] if isinstance(part, str))
    if first["type"] == "extra_forbidden":
        return f"unknown key {key!r}"
    return f"bad value for {key}: {first['input']!r:.80} ({cause[0].lower()}{cause[1:]})"
