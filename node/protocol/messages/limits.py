"""Size limits. Each has room for the messages it holds, so no liar can make a block too big."""

from bisect import bisect_right
from functools import partial

from dgrpo.node.swarm.manifest import MAX_MEMBERS, Manifest

# In one call: messages, commits, and the ids that a pull says it has.
MAX_PUSHED = 64
MAX_PULLED = 1024
MAX_COMMITS = 32
# The largest roster's votes in 128 views.
MAX_HAVE = 2**16

# A request that holds a credential and a few numbers.
SMALL_REQUEST_BYTES = 4096
PULL_REQUEST_BYTES = SMALL_REQUEST_BYTES + 34 * MAX_HAVE
# From a caller that has shown no right to join. It may be a member that the callee has yet to hear of.
STRANGER_REQUEST_BYTES = 2**16
# For an amendment too. A block has room for one in place of the founder's request to join.
JOIN_BYTES = 512
# For a token's id and its text. The longest tokens have more text, but not on average.
TOKEN_BYTES = 32
LOGPROB_BYTES = 4
# The slowest link that a node expects a file to come over.
SLOWEST_BYTES_PER_SECOND = 2**19
_SPARE_SECONDS = 10.0
_MOST_DOUBLINGS = 6
_SPARE = 2**16


def contribution_bytes(manifest: Manifest, slots: int) -> int:
    return _SPARE + slots * (
        32 + (TOKEN_BYTES + LOGPROB_BYTES * manifest.sampling.logprobs) * manifest.sampling.max_tokens
    )


def score_bytes(manifest: Manifest) -> int:
    functions = len(manifest.task.reward_functions)
    return 16 + sum(2 + len(name) for name in manifest.defenses) + (4 + 8 * functions if functions else 0)


def report_bytes(manifest: Manifest, members: int) -> int:
    return 1024 + 128 * members + manifest.slots * score_bytes(manifest)


def results_bytes(manifest: Manifest) -> int:
    """Return room for each unit's inputs and chunks, and for each slot's score or the check that it fails."""
    return 768 * manifest.grpo.units + manifest.slots * max(48, score_bytes(manifest))


def block_bytes(manifest: Manifest, members: int) -> int:
    joins = MAX_MEMBERS * (JOIN_BYTES + 256)
    return joins + members * (report_bytes(manifest, members) + results_bytes(manifest) + 4096)


def request_bytes(manifest: Manifest) -> int:
    """Return the limit for one call, which is the largest message that any roster allows."""
    return _SPARE + max(contribution_bytes(manifest, manifest.slots), block_bytes(manifest, MAX_MEMBERS))


def members_within(manifest: Manifest, limit: int) -> int:
    """Return the size of the largest roster whose every message fits in a call of `limit` bytes."""
    if _SPARE + contribution_bytes(manifest, manifest.slots) > limit:
        return 0
    return bisect_right(range(1, MAX_MEMBERS + 1), limit - _SPARE, key=partial(block_bytes, manifest))


def reply_bytes(manifest: Manifest) -> int:
    """Return the limit for one reply, which is the largest commit."""
    return 2 * request_bytes(manifest) + MAX_MEMBERS * (_SPARE + 512)


def download_seconds(size: int, timeouts: int) -> float:
    """Return how long a download may take. It doubles with each earlier try that ran out of time."""
    return (_SPARE_SECONDS + size / SLOWEST_BYTES_PER_SECOND) * 2.0 ** min(timeouts, _MOST_DOUBLINGS)
