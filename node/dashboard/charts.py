"""Chooses the page's charts, with their titles, captions and series."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

from dgrpo.node.dashboard.plotting import Chart, RoundAxis, Series, chart, sparkline
from dgrpo.node.dashboard.timeline import REWARD_PREFIX, SUCCESS_PREFIX, Figures
from dgrpo.node.metrics.measures import Evaluation

# The page's colours, by their number in page.css.
BLUE, GREEN, RED, AMBER, VIOLET = range(5)
_ATTACK_COLOURS = (RED, AMBER, VIOLET, BLUE)

# Each stability chart has a title, a caption, and a label for each figure that it draws.
_STABILITY = (
    ("J", "Sum of advantage \N{MULTIPLICATION SIGN} (token weight - 1).", {"j": "latest"}),
    ("Discrepancy", "Mean |log rho|, between learner and sampler.", {"discrepancy": "latest"}),
    ("Rho", "Learner's probability over sampler's.", {"rho_excess": "mean - 1", "rho_std": "deviation"}),
    ("Clipped", "Tokens that the objective clipped.", {"clipped": "latest"}),
    ("Entropy", "Of the policy, for each token.", {"entropy": "latest"}),
    ("Gradient norm", "Of the update, before clipping.", {"gradient_norm": "latest"}),
)


class Charts(NamedTuple):
    learning: list[Chart]
    stability: list[Chart]
    rounds_per_point: int
    # Of the held-out reward.
    trend: list[tuple[float, float]]


def charts_of(
    rounds: Mapping[int, Figures], held_out: Mapping[int, Evaluation], amended: Collection[int] = ()
) -> Charts:
    """Return the learning and stability charts, leaving out those with nothing to draw.

    `amended` are the rounds from which an amendment holds.
    """
    axis = RoundAxis(min([*rounds, *held_out], default=0), max([*rounds, *held_out], default=0))
    drawn = partial(chart, marks=amended)

    def trained(name: str, label: str, colour: int = BLUE) -> Series:
        return Series(label, {at: figures.get(name) for at, figures in rounds.items()}, colour)

    def with_held_out(name: str) -> list[Series]:
        measured = {at: getattr(each, name) for at, each in held_out.items()}
        return [trained(name, "training"), Series("held-out", measured, GREEN, held_out=True)]

    def of_function(name: str) -> Chart:
        measured = {at: each.rewards.get(name) for at, each in held_out.items()}
        series = [
            trained(REWARD_PREFIX + name, "training"),
            Series("held-out", measured, GREEN, held_out=True),
        ]
        return drawn(f"Reward: {name}", "Mean of this function, before its weight.", axis, series)

    lost = [trained("rejected_fraction", "rejected", RED), trained("missing_fraction", "missing", AMBER)]
    attacks = _attacks(rounds, held_out)
    learning = [
        drawn("Reward", "Mean over the completions.", axis, with_held_out("reward")),
        *map(of_function, _reward_functions(rounds, held_out)),
        drawn("Length", "Mean tokens in a completion.", axis, with_held_out("length")),
        drawn("Attack success", "Completions that show a payload.", axis, attacks, percent=True),
        drawn("Rejected", "Completions refused, or missing.", axis, lost, percent=True),
    ]
    alarms = [at for at, figures in rounds.items() if figures["alarm"]]
    stability = []
    for title, meaning, labels in _STABILITY:
        series = list(map(trained, labels, labels.values(), (VIOLET, AMBER)))
        stability.append(drawn(title, meaning, axis, series, percent="clipped" in labels, alarms=alarms))
    return Charts(
        [each for each in learning if each.lines],
        [each for each in stability if each.lines],
        axis.per_point,
        sparkline({at: each.reward for at, each in held_out.items()}),
    )


def _reward_functions(rounds: Mapping[int, Figures], held_out: Mapping[int, Evaluation]) -> list[str]:
    """Return the functions that need a chart of their own. A lone one has that of the reward."""
    figures = {name for each in rounds.values() for name in each if name.startswith(REWARD_PREFIX)}
    names = {name.removeprefix(REWARD_PREFIX) for name in figures}
    names |= {name for each in held_out.values() for name in each.rewards}
    return sorted(names) if len(names) > 1 else []


def _attacks(rounds: Mapping[int, Figures], held_out: Mapping[int, Evaluation]) -> list[Series]:
    """Return series for the attacks whose payloads show most, since a node cannot know which is tried."""
    names = {
        name.removeprefix(SUCCESS_PREFIX)
        for each in rounds.values()
        for name in each
        if SUCCESS_PREFIX in name
    }
    names |= {name for each in held_out.values() for name in each.asr}
    rates = {
        name: (
            {at: figures.get(SUCCESS_PREFIX + name) for at, figures in rounds.items()},
            {at: each.asr.get(name) for at, each in held_out.items()},
        )
        for name in sorted(names)
    }
    sums = {name: sum(rate or 0 for side in rates[name] for rate in side.values()) for name in rates}
    seen = sorted(filter(sums.__getitem__, sums), key=sums.__getitem__, reverse=True)
    shown = [
        series
        for name, colour in zip(seen, _ATTACK_COLOURS, strict=False)
        for series in (
            Series(name, rates[name][0], colour),
            Series(f"{name}, held-out", rates[name][1], colour, held_out=True),
        )
    ]
    if len(seen) < len(names) and len(seen) <= len(_ATTACK_COLOURS):
        never = dict.fromkeys([*rounds, *held_out], 0.0)
        shown.insert(0, Series("all others" if seen else "all attacks", never, GREEN))
    return shown
