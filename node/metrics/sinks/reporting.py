"""Passes a run's rounds and evaluations on to the sinks that the operator chose."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dgrpo.node.metrics.measures import Evaluation, RoundSummary
from dgrpo.node.metrics.sinks.feed import Feed
from dgrpo.node.metrics.sinks.scalars import evaluation_scalars, round_scalars
from dgrpo.node.metrics.sinks.wandb_run import Run, open_wandb_run


@dataclass(frozen=True)
class Reporter:
    """Takes each split's rounds in order. Those that a sink has already are left out, and no call waits."""

    feeds: Sequence[Feed]

    def round(self, summary: RoundSummary) -> None:
        for feed in self.feeds:
            feed.add(round_scalars(summary))

    def evaluation(self, round_number: int, evaluation: Evaluation) -> None:
        for feed in self.feeds:
            feed.add(evaluation_scalars(round_number, evaluation))


@contextmanager
def reporting(tensorboard: Path | None, wandb: Run | None) -> Iterator[Reporter]:
    """Report to event files in this folder, and to this run of Weights & Biases. Either may be None."""
    with ExitStack() as stack:
        feeds = []
        if tensorboard:
            from dgrpo.node.metrics.sinks.event_files import open_event_files

            feeds.append(Feed("TensorBoard", partial(open_event_files, tensorboard)))
        if wandb:
            feeds.append(Feed("Weights & Biases", partial(open_wandb_run, wandb)))
        yield Reporter([stack.enter_context(closing(feed)) for feed in feeds])
