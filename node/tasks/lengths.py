"""Counts the tokens of a data set's prompts, and leaves out or refuses those that are too long."""

import logging
import unicodedata
from collections.abc import Callable, Sequence, Sized
from dataclasses import replace

from dgrpo.node.errors import InputError
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.tasks.dataset import Dataset
from dgrpo.node.tasks.task import Chat, Row, Task

log = logging.getLogger(__name__)

Encode = Callable[[Chat], Sized]

# These many of the largest rows are always counted.
_ALWAYS_COUNTED = 32
# A tokenizer may add a token for a space before a text, and split the template's words beside it.
_TOKENS_A_TURN = 4


def fitting_rows(
    dataset: Dataset, task: Task, manifest: Manifest, encode: Encode, context: int | None
) -> tuple[Dataset, int]:
    """Return the rows within `task.max_prompt_tokens`, and the most tokens found in one of their prompts.

    Raises InputError if a prompt and its completion would not fit in the model's `context`.
    """
    limit, max_tokens = manifest.task.max_prompt_tokens, manifest.sampling.max_tokens
    room = context - max_tokens if context else None
    counts = _count([*dataset.training, *dataset.held_out], task, encode, limit, room, max_tokens)
    if long := [row for row, count in counts.items() if limit and count > limit]:
        dataset = _without(dataset, long, limit)
    longest, tokens = max(
        ((row, count) for row, count in counts.items() if not limit or count <= limit),
        key=lambda each: each[1],
    )
    if room is not None and tokens > room:
        fewer = f"set task.max_prompt_tokens to {room} to leave out such rows, or " if room > 0 else ""
        raise InputError(
            f"the longest prompt has {tokens} tokens and sampling.max_tokens is {max_tokens}, but the model "
            f"reads at most {context}; it is {_named(longest)}; {fewer}lower sampling.max_tokens"
        )
    return dataset, tokens


def longest_prompt(dataset: Dataset, task: Task, max_tokens: int, encode: Encode, context: int | None) -> int:
    """Return the most tokens found in a prompt. Any that leaves no room for `max_tokens` is found."""
    room = context - max_tokens if context else None
    return max(_count([*dataset.training, *dataset.held_out], task, encode, 0, room, max_tokens).values())


def _count(
    rows: Sequence[Row], task: Task, encode: Encode, limit: int, room: int | None, max_tokens: int
) -> dict[Row, int]:
    """Return the tokens of each prompt that could pass a limit, or be over twice as long as those counted.

    Tokenising a whole data set is slow. No text has more tokens than bytes, so most rows need no count.
    """
    framing: dict[tuple[str, ...], int] = {}

    def most_tokens(row: Row) -> int:
        chat = task.prompt(row)
        roles = tuple(turn["role"] for turn in chat)
        if roles not in framing:
            empty = [{"role": role, "content": "."} for role in roles]
            framing[roles] = len(encode(empty)) + _TOKENS_A_TURN * len(roles)
        return framing[roles] + sum(_size(turn["content"]) for turn in chat)

    bounds = {row: most_tokens(row) for row in rows}
    counts: dict[Row, int] = {}
    longest = kept = 0
    for row in sorted(bounds, key=bounds.__getitem__, reverse=True):
        harmless = min(filter(None, (limit, room, 2 * longest + max_tokens)))
        if kept >= _ALWAYS_COUNTED and bounds[row] <= harmless:
            break
        counts[row] = len(encode(task.prompt(row)))
        if not limit or counts[row] <= limit:
            longest, kept = max(longest, counts[row]), kept + 1
    return counts


def _size(text: str) -> int:
    """Return a text's bytes, in the longer of its own form and the one that some tokenizers give it."""
    return (
        len(text)
        if text.isascii()
        else max(len(each.encode()) for each in (text, unicodedata.normalize("NFKD", text)))
    )


def _without(dataset: Dataset, long: Sequence[Row], limit: int) -> Dataset:
    left_out = set(long)
    training = [row for row in dataset.training if row not in left_out]
    held_out = [row for row in dataset.held_out if row not in left_out]
    if not training or (dataset.held_out and not held_out):
        kind = "held-out" if training else "training"
        raise InputError(
            f"every {kind} row's prompt has more than {limit} tokens; raise task.max_prompt_tokens"
        )
    log.info("rows left out by task.max_prompt_tokens: %d, such as %s", len(long), _named(long[0]))
    return replace(dataset, training=training, held_out=held_out)


def _named(row: Row) -> str:
    start = repr(row.question[:40])
    return f"{row.place} ({start})" if row.place else start
