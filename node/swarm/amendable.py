"""The settings that a founder may change while its swarm runs, and how far."""

from collections.abc import Mapping
from typing import Any

from dgrpo.node.errors import InputError
from dgrpo.node.swarm.manifest import SEED_DEFENSE, Manifest

AMENDABLE = (
    "grpo.lr",
    "grpo.schedule",
    "grpo.decay_rounds",
    "grpo.min_lr_ratio",
    "grpo.prompts",
    "grpo.group",
    "sampling.max_tokens",
    "grace",
)
# With less, rounds might stop ending, and then no block could undo the change.
SHORTEST_GRACE = 1.0
FORK = "`dgrpo-node fork` founds a swarm with any settings"


def amended(founding: Manifest, settings: Mapping[str, Any]) -> Manifest:
    """Return the founding manifest with these settings. Raises InputError for one that is not allowed."""
    if unlisted := [key for key in settings if key not in AMENDABLE]:
        # This names a key that is misspelt.
        Manifest().changed({unlisted[0]: Manifest().flat().get(unlisted[0])})
        raise InputError(
            f"{unlisted[0]} cannot be changed in a running swarm, but only {', '.join(AMENDABLE)}; {FORK}"
        )
    manifest = founding.changed(settings)
    if manifest.grace < (least := min(SHORTEST_GRACE, founding.grace)):
        raise InputError(f"grace cannot go under {least:g} s, or the members might never end a round")
    if founding.heterogeneous and manifest.sampling.max_tokens > founding.sampling.max_tokens:
        raise InputError(
            f"sampling.max_tokens cannot go over {founding.sampling.max_tokens} in a heterogeneous swarm, "
            f"since other members' models may not read more; {FORK}"
        )
    if weakened := _weakened(founding, manifest):
        raise InputError(f"{weakened}; {FORK}")
    return manifest


def _weakened(founding: Manifest, manifest: Manifest) -> str | None:
    """Return how the manifest would weaken a defense of the founding one, if it would."""
    if founding.measures_drift and manifest.grpo.lr > founding.grpo.lr:
        return (
            f"grpo.lr cannot go over {founding.grpo.lr:g} in a swarm with slack, "
            "since the limit on a forged anchor was set for that rate"
        )
    texts_are_fixed = founding.checks_seeds and not founding.slack
    compares_texts = founding.heterogeneous or set(founding.defenses) - {SEED_DEFENSE}
    for name in ("prompts", "group") if compares_texts and not texts_are_fixed else ():
        if getattr(manifest.grpo, name) < (least := getattr(founding.grpo, name)):
            return (
                f"grpo.{name} cannot go under {least} in this swarm, "
                "since its defenses would have fewer completions to compare"
            )
    return None
