"""Lays out charts. Positions are percentages of a chart's width and height, so it fits any screen."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

# With more rounds than this, each point is the mean of several.
MAX_POINTS = 200
# A held-out series with more points than this has no dots, since they would run together.
MAX_DOTS = 40


class Series(NamedTuple):
    label: str
    # The keys are round numbers.
    values: Mapping[int, float | None]
    colour: int = 0
    held_out: bool = False


class AxisTick(NamedTuple):
    at: float
    label: str


class Line(NamedTuple):
    """A series laid out as points, with its latest value as text."""

    series: Series
    points: list[tuple[float, float]]
    dots: bool
    latest: str


@dataclass(frozen=True)
class Chart:
    """Everything that the template needs to draw one chart."""

    title: str
    meaning: str
    lines: list[Line]
    x_ticks: list[AxisTick]
    y_ticks: list[AxisTick]
    # The start and the width of each stretch in which the alarm was raised.
    alarms: list[tuple[float, float]]
    # The position of each round from which an amendment holds.
    marks: list[float]
    # What the tooltip shows: an x position, its rounds, and each line's value there.
    readings: list[tuple[float, str, list[str | None]]]


@dataclass(frozen=True)
class RoundAxis:
    """The horizontal axis, which all the charts share."""

    first: int
    last: int

    @property
    def per_point(self) -> int:
        return math.ceil(max(1, self.last - self.first) / MAX_POINTS)

    def group(self, round_number: int) -> range:
        """Return the rounds that share a point with this one. Round 0, before any training, is alone."""
        end = math.ceil(round_number / self.per_point) * self.per_point
        return range(max(self.first, end - self.per_point + 1), min(self.last, end) + 1)

    def x(self, round_number: float) -> float:
        """Return the horizontal position of a round."""
        return round(100 * (round_number - self.first) / max(1, self.last - self.first), 2)

    def ticks(self) -> list[AxisTick]:
        step = max(1, round(_round_step((self.last - self.first) / 5 or 1)))
        marked = range(math.ceil(self.first / step) * step, self.last + 1, step)
        return [AxisTick(self.x(each), f"{each:,}") for each in marked]


def chart(
    title: str,
    meaning: str,
    rounds: RoundAxis,
    series: Sequence[Series],
    *,
    percent: bool = False,
    alarms: Collection[int] = (),
    marks: Collection[int] = (),
) -> Chart:
    """Lay out the series as a chart, shade the rounds in `alarms`, and draw a line at those in `marks`."""
    known = [(each, values) for each in series if (values := _finite(each.values))]
    means = [_means(values, rounds) for _, values in known]
    levels = _levels([value for each in means for value in each.values()] or [0.0], percent)

    def y(value: float) -> float:
        return round(100 * (levels[-1] - value) / (levels[-1] - levels[0]), 1)

    def shown(value: float) -> str:
        return f"{value:.1%}" if percent else format_number(value)

    lines = [
        Line(
            each,
            [(rounds.x(group[-1]), y(value)) for group, value in points.items()],
            dots=len(points) <= (MAX_DOTS if each.held_out else 1),
            latest=shown(values[max(values)]),
        )
        for (each, values), points in zip(known, means, strict=True)
    ]
    readings = [
        (
            rounds.x(group[-1]),
            _named(group),
            [shown(each[group]) if group in each else None for each in means],
        )
        for group in sorted({group for each in means for group in each}, key=min)
    ]
    y_ticks = [
        AxisTick(y(level), f"{100 * level:g}%" if percent else format_number(level)) for level in levels
    ]
    marked = [rounds.x(at) for at in sorted(marks) if rounds.first <= at <= rounds.last]
    return Chart(title, meaning, lines, rounds.ticks(), y_ticks, _stretches(alarms, rounds), marked, readings)


def sparkline(values: Mapping[int, float | None]) -> list[tuple[float, float]]:
    """Lay out a series without axes. Its height starts from zero, as in a chart. One value gives no line."""
    if len(known := _finite(values)) < 2:
        return []
    return chart("", "", RoundAxis(min(known), max(known)), [Series("", known)]).lines[0].points


def format_number(value: float | None) -> str:
    """Return a number with about three significant digits, or a dash for None."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value + 0.0:.3g}".replace("e-0", "e-")


def _finite(values: Mapping[int, float | None]) -> dict[int, float]:
    return {at: value for at, value in values.items() if value is not None and math.isfinite(value)}


def _means(values: Mapping[int, float], rounds: RoundAxis) -> dict[range, float]:
    grouped, size = defaultdict(list), rounds.per_point
    for at in sorted(values):
        grouped[math.ceil(at / size) * size].append(values[at])
    return {rounds.group(end): fmean(each) for end, each in grouped.items()}


def _levels(values: Sequence[float], percent: bool) -> list[float]:
    """Return round tick values that span the values and zero, so that noise does not look like a trend."""
    low, high = min(0.0, *values), max(0.0, *values)
    if high == low:
        high = 1.0
    elif percent:
        # One stray completion should not fill the chart.
        high = max(high, 0.1)
    step = _round_step((high - low) / 5)
    return [step * each for each in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _round_step(least: float) -> float:
    """Return the smallest step that is at least `least` and is 1, 2 or 5 times a power of ten."""
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * each for each in (1, 2, 5, 10) if unit * each >= least)


def _stretches(alarms: Collection[int], rounds: RoundAxis) -> list[tuple[float, float]]:
    """Return the start and the width of each unbroken run of rounds with the alarm raised."""
    stretches: list[list[int]] = []
    for group in sorted(set(map(rounds.group, alarms)), key=min):
        if stretches and stretches[-1][1] == group.start - 1:
            stretches[-1][1] = group[-1]
        else:
            stretches.append([max(rounds.first, group.start - 1), group[-1]])
    return [(rounds.x(start), round(rounds.x(end) - rounds.x(start), 2)) for start, end in stretches]


def _named(group: range) -> str:
    return f"Round {group.start:,}" if len(group) == 1 else f"Rounds {group.start:,} to {group[-1]:,}"
