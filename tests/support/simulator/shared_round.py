"""The stand-in model's side of a shared update, as `round.shared_round` is the real model's."""

from dgrpo.node.errors import Halt
from dgrpo.node.protocol.messages.blobs import Blob
from dgrpo.node.protocol.messages.results import FalseSlot, PieceResult
from dgrpo.node.swarm.records import Score
from support.simulator.model import reward


class SharedRound:
    def __init__(self, host, manifest, weights, batch):
        """`batch` has a slot, text, reward and sender for each accepted completion."""
        self.weights = weights
        self._host = host
        self._manifest = manifest
        self._entries = {
            each[0].prompt * manifest.grpo.group + each[0].sample: each for each in sorted(batch)
        }
        self._is_unchecked = manifest.defenses == ["seed"]
        self._results = {}

    def result(self, piece):
        if piece.units not in self._results:
            self._results[piece.units] = self._compute(piece)
        return self._results[piece.units]

    def signed(self, piece):
        return self._host.conduct.result(piece, self.result(piece))

    def error(self, piece):
        is_true = self.result(piece) == piece.settled or self._host.conduct.accepts_anything
        return "" if is_true else f"{piece.signers} signed a false result for {piece.name}"

    def objection(self, pieces):
        return next(filter(None, (self.error(each) for each in pieces if each.units in self._results)), "")

    def take_step(self, pieces):
        sums = self._host.disk.sums
        for piece in pieces:
            if piece.settled.sum not in sums and self.result(piece) != piece.settled:
                raise Halt(f"{piece.signers} signed a false result for {piece.name}")
        self.weights = self.weights.stepped([sums.get(each.settled.sum) for each in pieces])
        self._is_unchecked, self._results = False, {}
        sums.end_step()

    def _compute(self, piece):
        entries = {at: self._entries[at] for at in piece.slots(self._manifest) if at in self._entries}
        false = {}
        for at, (slot, text, _, sender) in entries.items() if self._is_unchecked else ():
            if text != self.weights.sample(slot).text:
                false.setdefault(sender, FalseSlot(at, "seed"))
        if false:
            return PieceResult(self.weights.digest, tuple(false.values()))
        batch = [
            (slot, text, reward(text) if agreed is None else agreed)
            for slot, text, agreed, _ in entries.values()
        ]
        scores = tuple(Score(each[2]) for each in batch) if self._is_unchecked else ()
        data = self.weights.sum_of(batch)
        return PieceResult(self.weights.digest, (), scores, self._host.disk.sums.add(data, Blob.of_sum(data)))
