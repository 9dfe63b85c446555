"""Writes the anchor that a member offers, and measures one that it is offered."""

from dgrpo.node.errors import Halt
from dgrpo.node.protocol.chain.anchors import UNUSABLE, Distance
from dgrpo.node.protocol.messages.blobs import ANCHOR, Blob, anchor_name
from dgrpo.node.round.drift import rounded_for_anchor
from dgrpo.node.round.hooks import Hooks
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.store.blob_store import BlobStore, blob_of
from dgrpo.node.store.files import move_durably
from dgrpo.node.store.weights_file import read_weights, write_weights


def write_anchor(trainer: Trainer, files: BlobStore, hooks: Hooks) -> Blob:
    """Write this member's weights as an anchor, and serve it."""
    draft = files.folder / f"{ANCHOR}own"
    write_weights(draft, rounded_for_anchor(hooks.anchor_weights(trainer), trainer.founding))
    blob = blob_of(draft)
    move_durably(draft, files.folder / anchor_name(blob))
    files.blobs[anchor_name(blob)] = blob
    return blob


def measure_anchor(trainer: Trainer, files: BlobStore, blob: Blob, hooks: Hooks) -> Distance:
    """Return how far a downloaded anchor is from this member's weights."""
    try:
        weights = read_weights(files.folder / anchor_name(blob), trainer.learner.weights())
    except Halt:
        return UNUSABLE
    return hooks.anchor_distance(trainer, weights)
