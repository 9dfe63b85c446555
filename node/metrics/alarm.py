"""Raises an alarm when J keeps rising, which means that training is following a bias in the token weights.

J is the sum, over a round's tokens, of advantage x (token weight - 1).
"""

import logging
from collections import deque
from statistics import correlation, fmean, linear_regression

from dgrpo.node.metrics.measures import Alarm, RoundSummary, Stability
from dgrpo.node.protocol.consensus.quorum import tolerated_liars
from dgrpo.node.swarm.manifest import Manifest

log = logging.getLogger(__name__)


class AlarmWatch:
    """Keeps the summaries of the last `alarm.window` rounds, and tests their J for a trend."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._window: deque[RoundSummary] = deque(maxlen=manifest.alarm.window)

    def after(self, summary: RoundSummary) -> Alarm | None:
        """Add a new round, and return the alarm if it holds. Log it unless the window has one already."""
        is_first = not any(each.alarm for each in self._window)
        self.recall(summary)
        alarm = self._alarm()
        if alarm and is_first:
            log.warning("alarm: %s", alarm.message)
        return alarm

    def recall(self, summary: RoundSummary) -> None:
        """Add a round without testing it. After a gap in the rounds, the window starts again."""
        if self._window and self._window[-1].round != summary.round - 1:
            self._window.clear()
        self._window.append(summary)

    @property
    def calls_halt(self) -> bool:
        """Whether this member asks the swarm to halt.

        Where liars can bend their own J, the sum must still rise without the senders whose J rises most.
        """
        if self._manifest.alarm.action != "halt" or not (self._window and self._window[-1].alarm):
            return False
        if self._manifest.samples_exactly:
            # There a liar can change only who samples a slot, which must not move the halt.
            return True
        senders = sorted({sender for each in self._window for sender in each.sender_stability})
        own = [self._js([each.sender_stability.get(sender) for each in self._window]) for sender in senders]
        members = len(self._window[-1].senders)
        doubted = min(members - 1, max(1, tolerated_liars(members)))
        trusted = sorted(own, key=_rise, reverse=True)[doubted:]
        return bool(trusted) and self._is_rising(list(map(sum, zip(*trusted, strict=True))))

    def _alarm(self) -> Alarm | None:
        settings, first, last = self._manifest.alarm, self._window[0].round, self._window[-1].round
        js = self._js([each.stability for each in self._window])
        if settings.action == "off" or len(js) < settings.window or not self._is_rising(js):
            return None
        quarter, found = len(js) // 4, trend(js)
        message = (
            f"J rose from {fmean(js[:quarter]):.3g} to {fmean(js[-quarter:]):.3g} over rounds {first} "
            f"to {last} (correlation {found:.2f}, threshold {settings.threshold:g}), so the token weights "
            f"are biased, and the model may be following them; try {', or '.join(_remedies(self._manifest))}"
        )
        return Alarm(round=last, correlation=found, message=message)

    def _js(self, figures: list[Stability | None]) -> list[float]:
        """Return the J in each round's figures. Where batches were resized, it is scaled to one size."""
        js = list(map(_j, figures))
        if len({each.amended_size for each in self._window}) == 1:
            return js
        tokens = list(map(_tokens, self._window))
        mean = fmean(tokens)
        return [j * mean / max(1, count) for j, count in zip(js, tokens, strict=True)]

    def _is_rising(self, js: list[float]) -> bool:
        """Return whether J rises both steadily and far enough. A correlation alone has no scale."""
        settings, tokens = self._manifest.alarm, fmean(_tokens(each) for each in self._window)
        return trend(js) >= settings.threshold and _rise(js) >= settings.min_rise * tokens


def _j(stability: Stability | None) -> float:
    return stability.j if stability else 0.0


def _tokens(summary: RoundSummary) -> int:
    return summary.stability.tokens if summary.stability else 0


def _rise(js: list[float]) -> float:
    """Return how far the fitted line rises over the window."""
    return linear_regression(range(len(js)), js).slope * len(js)


def trend(js: list[float]) -> float:
    """Return Pearson's correlation of J with the round number, or 0 if J is constant."""
    return correlation(range(len(js)), js) if len(set(js)) > 1 else 0.0


def _remedies(manifest: Manifest) -> list[str]:
    """Return a remedy for each thing that makes a token's weight differ from 1 in this swarm."""
    grpo, clips = manifest.grpo, manifest.grpo.updates > 1
    remedies = {
        "probe.delta = 1": manifest.probe.delta != 1,
        "the seed defense with check_logprobs": grpo.tis
        and not (manifest.checks_seeds and manifest.check_logprobs),
        "a more precise sampler": grpo.tis,
        'grpo.objective = "gspo"': clips and grpo.objective != "gspo",
        "fewer grpo.updates": clips,
        "a lower grpo.lr": True,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
