"""What a home keeps, so that its disk use is bounded."""

from dgrpo.node.store.ledger import Ledger
from dgrpo.node.store.local import Retention
from dgrpo.node.store.shelf import ANCHOR, Shelf, snapshot_name


def served_names(ledger: Ledger, shelf: Shelf, retention: Retention) -> list[str]:
    anchors = [each.file for each in ledger.landmarks() if each.file.startswith(ANCHOR)]
    return [
        *map(snapshot_name, shelf.snapshot_rounds()[: retention.snapshots]),
        *anchors[: retention.snapshots],
    ]


def tidy(ledger: Ledger, shelf: Shelf, retention: Retention, round_number: int) -> None:
    """Between rounds, when no anchor is on offer."""
    served, landmarks = served_names(ledger, shelf, retention), ledger.landmarks()
    audited = [] if retention.rounds else [each.file for each in landmarks if each.file.startswith(ANCHOR)]
    shelf.keep_only({*served, *audited})
    # A peer needs the commits that follow what it has been offered.
    offered = [each.round for each in landmarks if each.file in served][: retention.snapshots]
    if retention.rounds and offered:
        ledger.prune(min(*offered, round_number + 1 - retention.rounds))
