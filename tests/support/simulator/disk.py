"""What a simulated node keeps through a crash: the real ledger in memory, and its files of weights."""

import sqlite3

from dgrpo.node.protocol.messages.blobs import ANCHOR, SNAPSHOT, snapshot_name
from dgrpo.node.store.ledger import SCHEMA, Ledger
from dgrpo.node.store.sum_cache import SumCache
from support.simulator.model import Weights


class Disk:
    """It stands in for a `BlobStore` too."""

    def __init__(self, genesis):
        database = sqlite3.connect(":memory:")
        database.executescript(SCHEMA)
        self.ledger = Ledger(database)
        self.ledger.found(genesis)
        self.files = {}
        self.blobs = {}
        # Not on the disk, so each start empties it.
        self.sums = SumCache()
        # A round, and the weights after it.
        self.checkpoint = None
        # The rounds up to which ledgers were set aside.
        self.set_aside = []
        self.invited = None
        # Why a real node would refuse to start.
        self.barred = None

    def write(self, name, weights):
        self.files[name] = weights
        self.serve(name)

    def serve(self, name):
        if name in self.files:
            self.blobs[name] = self.files[name].blob

    def piece(self, chunk, offset):
        held = (self.files[name].data for name, blob in self.blobs.items() if chunk in blob.chunks)
        return next(held, b"") or self.sums.piece(chunk, offset)

    def snapshot_rounds(self):
        names = [name for name in self.files if name.startswith(SNAPSHOT) and name.endswith(".safetensors")]
        return sorted((int(name.removeprefix(SNAPSHOT).partition(".")[0]) for name in names), reverse=True)

    def keep_only(self, names):
        self.files = {name: each for name, each in self.files.items() if name in names}
        self.blobs = {name: each for name, each in self.blobs.items() if name in names}

    def latest_weights(self, genesis):
        """Return the round and weights to resume from, chosen as `round.resuming.resume` chooses them."""
        first, end = max(0, self.ledger.first_round() - 1), self.ledger.chain(genesis).height.round
        stored = [self.checkpoint] if self.checkpoint else []
        stored += [(each, self.files[snapshot_name(each)]) for each in self.snapshot_rounds()]
        anchors = [each for each in self.ledger.sync_points() if each.file.startswith(ANCHOR)]
        stored += [(each.round - 1, self.files[each.file]) for each in anchors if each.file in self.files]
        oldest = 0 if genesis.manifest.heterogeneous else first
        usable = [each for each in stored if oldest <= each[0] < end]
        assert usable or not oldest, "the home has no weights from which its pruned ledger leads on"
        round_number, weights = max(usable, default=(0, Weights()))
        return max(round_number, first), weights
