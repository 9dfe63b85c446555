"""A stand-in for the model. Its weights are a hash of all that it was trained on."""

import math
import struct
from typing import NamedTuple

from dgrpo.node.protocol.chain.anchors import UNUSABLE, Distance
from dgrpo.node.protocol.messages.blobs import Blob
from dgrpo.node.protocol.messages.wire import digest_of
from dgrpo.node.swarm.deal import round_slots
from dgrpo.node.swarm.records import Completion, Score, Verdict

ROWS = 16
_FILE = struct.Struct(">32sq")
FILE_BYTES = _FILE.size


class Weights(NamedTuple):
    learned: bytes = bytes(32)
    # What unlike rounding has added up to. Only a swarm with slack has any.
    noise: int = 0

    @classmethod
    def read(cls, data):
        return cls(*_FILE.unpack(data))

    @property
    def data(self):
        return _FILE.pack(*self)

    @property
    def blob(self):
        return Blob(FILE_BYTES, (digest_of(self.data),))

    @property
    def digest(self):
        return digest_of(self.data)

    @property
    def optimiser_digest(self):
        return digest_of(b"optimiser" + self.learned)

    @property
    def drift_probe(self):
        return (self.noise / 1024,)

    def sample(self, slot):
        return Completion(slot.row, digest_of(self.learned + slot.seed.to_bytes(8)).hex()[:8], ())

    def check(self, manifest, share, contribution):
        sent = contribution.completions
        if contribution.error or [each.row for each in sent] != [slot.row for slot in share]:
            return Verdict(contribution.digest, "shape", cause="it has the wrong rows")
        if manifest.checks_seeds and list(sent) != [self.sample(slot) for slot in share]:
            return Verdict(contribution.digest, "seed", cause="it was not sampled")
        return Verdict(contribution.digest, scores=tuple(Score(reward(each.text)) for each in sent))

    def trained(self, batch, noise=0, steps=1):
        """Return the weights after a batch of (slot, text, reward)."""
        weights = self
        for _ in range(steps):
            weights = weights.stepped([weights.sum_of(batch)])
        return Weights(weights.learned, self.noise + noise)

    def sum_of(self, batch):
        """Return a number that adds up over any split of the batch."""
        terms = (int.from_bytes(digest_of(self.learned + repr(each).encode())) for each in batch)
        return (sum(terms) % 2**256).to_bytes(32)

    def stepped(self, sums):
        total = sum(map(int.from_bytes, sums)) % 2**256
        return Weights(digest_of(self.learned + total.to_bytes(32)), self.noise)

    def distance(self, other):
        return (
            Distance(0, math.fabs(self.noise - other.noise) / 2**16)
            if other.learned == self.learned
            else UNUSABLE
        )


def reward(text):
    return float(sum(text.encode()) % 2)


def trained_alone(manifest, changes):
    """Yield the weights of one honest machine after each round, from round 0.

    `changes` has the settings that change after a round. It may be filled in as the rounds go by.
    """
    weights, round_number, rows_taken = Weights(), 0, 0
    while True:
        yield weights
        manifest = manifest.changed(changes[round_number]) if round_number in changes else manifest
        offset = rows_taken - round_number * manifest.grpo.prompts
        round_number, rows_taken = round_number + 1, rows_taken + manifest.grpo.prompts
        slots = round_slots(manifest, round_number, ROWS, offset)
        texts = {slot: weights.sample(slot).text for slot in slots}
        batch = [(slot, text, reward(text)) for slot, text in texts.items()]
        weights = weights.trained(batch, steps=manifest.grpo.updates)
