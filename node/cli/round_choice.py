"""The `--round` flag of `export` and `eval`."""

import logging
import re
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dgrpo.node.cli.views.terminal import number
from dgrpo.node.errors import InputError

if TYPE_CHECKING:
    from dgrpo.node.history.rounds import History

log = logging.getLogger(__name__)

BEST, LAST, DEFAULT = "best", "last", "default"

Round = Annotated[
    str | None,
    Option(
        "--round",
        metavar="N|last|best",
        help="The default is the best on held-out prompts, or the last after a `stop`.",
    ),
]


def parse_round(wanted: str | None) -> int | str:
    if wanted is None:
        return DEFAULT
    text = wanted.strip().lower()
    if text in (BEST, LAST):
        return text
    if not re.fullmatch("[0-9]{1,18}", text):
        raise InputError(f"--round takes a round's number, `last` or `best`, not {wanted!r:.40}")
    return int(text)


def is_by_reward(history: "History", choice: int | str) -> bool:
    """Return whether the best round is wanted. Members measure other rounds, so a stop makes it the last."""
    return choice == BEST or (choice == DEFAULT and history.last != history.amendments.stop_round)


def chosen_round(history: "History", choice: int | str) -> int:
    """Return the round that `--round` stands for, and log why it was chosen."""
    last, best = history.last, history.best
    if is_by_reward(history, choice):
        choice = BEST
    elif choice == DEFAULT:
        choice = LAST
        log.info("taking round %d, on which the founder stopped every member", last)
        if best not in (None, last):
            log.info("round %d measured better on this node; `--round best` takes it", best)
    chosen = choice if isinstance(choice, int) else last if choice == LAST or best is None else best
    history.require(chosen)
    if history.halted_at is not None:
        level = logging.WARNING if history.is_past_halt(chosen) else logging.INFO
        log.log(level, "the swarm halted on an alarm; its last good round is %d", history.halted_at)
    if choice == BEST and best is not None:
        reward = number(history.held_out[best].reward) if best in history.held_out else "unknown"
        log.info("taking round %d, the best on held-out prompts (reward %s)", best, reward)
        if best == 0:
            log.warning(
                "round 0 is the model before this swarm's training, and no later one has measured better"
            )
        if best != last:
            known = history.held_out.get(last)
            outcome = f"measured {number(known.reward)}" if known else "has not been measured"
            does = "takes" if known else "takes and measures"
            log.info("round %d is the last, and %s; `--round last` %s it", last, outcome, does)
    elif choice == BEST:
        log.info("taking round %d, the last, since no trained round has been measured", last)
    return chosen
