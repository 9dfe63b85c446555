"""Deals a round's slots to the members.

A slot's row and seed never depend on the roster, so a member gains nothing by choosing its key.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256

from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.manifest import Manifest


@dataclass(frozen=True, order=True)
class Slot:
    """One completion to sample: its prompt's index in the round, its index in the group, its row and seed."""

    prompt: int
    sample: int
    row: int
    seed: int


# The slots that are dealt to one member.
Share = tuple[Slot, ...]
Deal = dict[PeerId, Share]


def derived_seed(*parts: int | str) -> int:
    """Hash the parts to a seed. It has 63 bits, since vLLM takes a signed 64-bit integer."""
    text = "/".join(str(part) for part in parts)
    return int.from_bytes(sha256(text.encode()).digest()[:8], "big") >> 1


def round_slots(manifest: Manifest, round_number: int, row_count: int, row_offset: int = 0) -> list[Slot]:
    """Return all of a round's slots, group by group. The rows are reshuffled in each epoch."""
    grpo, first = manifest.grpo, (round_number - 1) * manifest.grpo.prompts + row_offset
    return list(_slots(manifest.seed, grpo.prompts, grpo.group, round_number, first, row_count))


def deal(manifest: Manifest, round_number: int, row_count: int, roster: Sequence[PeerId]) -> Deal:
    """Return each member's share in a round's first pass, when shares are equal."""
    slots = round_slots(manifest, round_number, row_count)
    return shares_of(slots, slot_owners(manifest, round_number, roster), roster)


def shares_of(slots: Sequence[Slot], owners: Sequence[PeerId | None], roster: Sequence[PeerId]) -> Deal:
    """Group the slots by their owners. A slot whose owner is None is in no share."""
    shares: dict[PeerId, list[Slot]] = {member: [] for member in roster}
    for slot, owner in zip(slots, owners, strict=True):
        if owner:
            shares[owner].append(slot)
    return {member: tuple(share) for member, share in shares.items()}


def slot_owners(manifest: Manifest, round_number: int, roster: Sequence[PeerId]) -> list[PeerId]:
    """Return each slot's owner when shares are equal.

    Slots (horizontal) or groups (vertical) go round the roster, starting one member further on each round.
    """
    step = slots_dealt_together(manifest)
    return [roster[(index // step + round_number) % len(roster)] for index in range(manifest.slots)]


def most_draws(manifest: Manifest, share: Share) -> int:
    """Return how many samples the rules give a member time to draw for a share."""
    # Where drills are allowed, that includes choosing among `attack.samples` for each prompt.
    choices = manifest.attack.samples * len({slot.prompt for slot in share}) if manifest.drills else 0
    return max(len(share), choices)


def slots_dealt_together(manifest: Manifest) -> int:
    """Return how many slots are dealt together: one, or a whole group in a vertical swarm."""
    return 1 if manifest.topology == "horizontal" else manifest.grpo.group


@lru_cache(maxsize=4)
def _slots(
    seed: int, prompts: int, group: int, round_number: int, first: int, row_count: int
) -> tuple[Slot, ...]:
    slots = []
    for prompt in range(prompts):
        epoch, place = divmod(first + prompt, row_count)
        row = _shuffled_rows(seed, epoch, row_count)[place]
        for sample in range(group):
            slots.append(Slot(prompt, sample, row, derived_seed("slot", seed, round_number, prompt, sample)))
    return tuple(slots)


@lru_cache(maxsize=2)
def _shuffled_rows(seed: int, epoch: int, row_count: int) -> list[int]:
    # A hash, because no random generator promises the same order in every release.
    return sorted(range(row_count), key=lambda row: derived_seed("row", seed, epoch, row))
