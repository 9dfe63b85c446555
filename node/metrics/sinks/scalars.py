"""Names the figures of a round and of an evaluation, as TRL's GRPOTrainer does where it has them too."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from dgrpo.node.metrics.measures import Evaluation, RoundSummary, Tally, total

Split = Literal["train", "eval"]
SPLITS: tuple[Split, ...] = ("train", "eval")


class Scalars(NamedTuple):
    split: Split
    round: int
    values: Mapping[str, float]


def round_scalars(summary: RoundSummary) -> Scalars:
    tally = total(summary.senders.values())
    values = _means("train", tally) | {
        "train/loss": summary.loss,
        "train/grad_norm": summary.gradient_norm,
        "train/learning_rate": summary.learning_rate,
        "train/step_time": sum(summary.timing.seconds.values()) if summary.timing else None,
        "train/groups_with_signal": summary.groups_with_signal,
        "swarm/members": len(summary.senders),
        "swarm/rejected": tally.rejected,
        "swarm/missing": tally.missing,
    }
    if stability := summary.stability:
        values |= {
            "train/entropy": stability.entropy,
            "train/clip_ratio/region_mean": stability.clipped,
            "train/sampling/sampling_logp_difference/mean": stability.discrepancy,
            "train/sampling/importance_sampling_ratio/mean": stability.rho_mean,
            "train/j": stability.j,
        }
    return Scalars("train", summary.round, _known(values))


def evaluation_scalars(round_number: int, evaluation: Evaluation) -> Scalars:
    return Scalars("eval", round_number, _known(_means("eval", evaluation)))


def _means(split: Split, measured: Tally | Evaluation) -> dict[str, float | None]:
    return {
        f"{split}/reward": measured.reward,
        f"{split}/completions/mean_length": measured.length,
        **{f"{split}/rewards/{name}/mean": mean for name, mean in measured.rewards.items()},
    }


def _known(values: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in values.items() if value is not None and math.isfinite(value)}
