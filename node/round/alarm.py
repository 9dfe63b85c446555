"""Watches J for a trend: the sign that the optimiser is following a bias in the token weights."""

import logging
from collections import deque
from statistics import correlation, fmean

from dgrpo.node.round.measures import Alarm, RoundSummary
from dgrpo.node.swarm.manifest import Manifest

log = logging.getLogger(__name__)


class Watch:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._window: deque[RoundSummary] = deque(maxlen=manifest.alarm.window)

    def after(self, summary: RoundSummary) -> Alarm | None:
        news = not any(each.alarm for each in self._window)
        self.recall(summary)
        alarm = self._alarm()
        if alarm and news:
            log.warning("alarm: %s", alarm.message)
        return alarm

    def recall(self, summary: RoundSummary) -> None:
        """A node that has skipped rounds says nothing until it has seen a whole window."""
        if self._window and self._window[-1].round != summary.round - 1:
            self._window.clear()
        self._window.append(summary)

    @property
    def calls_halt(self) -> bool:
        return self._manifest.alarm.action == "halt" and bool(self._window and self._window[-1].alarm)

    def _alarm(self) -> Alarm | None:
        settings, first, last = self._manifest.alarm, self._window[0].round, self._window[-1].round
        js = [each.stability.j if each.stability else 0.0 for each in self._window]
        if settings.action == "off" or len(js) < settings.window or (found := trend(js)) < settings.threshold:
            return None
        quarter = len(js) // 4
        message = (
            f"J rose from {fmean(js[:quarter]):.3g} to {fmean(js[-quarter:]):.3g} over rounds {first} "
            f"to {last} (correlation {found:.2f}, threshold {settings.threshold:g}), so the model is "
            f"following a bias in the token weights; try {', or '.join(_remedies(self._manifest))}"
        )
        return Alarm(round=last, correlation=found, message=message)


def trend(js: list[float]) -> float:
    """Pearson's correlation with the round."""
    return correlation(range(len(js)), js) if len(set(js)) > 1 else 0.0


def _remedies(manifest: Manifest) -> list[str]:
    """For each thing that makes a token's weight differ from 1 in this swarm."""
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
