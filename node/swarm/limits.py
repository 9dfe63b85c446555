"""Size limits in bytes. Each has room for the messages it holds, so no liar can make a block too big."""

from dgrpo.node.swarm.manifest import MAX_MEMBERS, Manifest

JOIN_BYTES = 512
# For a token's id and its text. The longest tokens have more text, but not on average.
TOKEN_BYTES = 32
LOGPROB_BYTES = 4
_SPARE = 2**16


def contribution_bytes(manifest: Manifest, slots: int) -> int:
    return _SPARE + slots * (
        32 + (TOKEN_BYTES + LOGPROB_BYTES * manifest.sampling.logprobs) * manifest.sampling.max_tokens
    )


def report_bytes(manifest: Manifest, members: int) -> int:
    mark = 16 + sum(2 + len(name) for name in manifest.defenses)
    return 1024 + 128 * members + manifest.slots * mark


def block_bytes(manifest: Manifest, members: int) -> int:
    joins = MAX_MEMBERS * (JOIN_BYTES + 256)
    return joins + members * (report_bytes(manifest, members) + 2048)


def request_bytes(manifest: Manifest) -> int:
    """One call: the largest message that any roster allows."""
    return _SPARE + max(contribution_bytes(manifest, manifest.slots), block_bytes(manifest, MAX_MEMBERS))


def reply_bytes(manifest: Manifest) -> int:
    """One reply: the largest commit."""
    return 2 * request_bytes(manifest) + MAX_MEMBERS * (_SPARE + 512)
