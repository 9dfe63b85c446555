"""The node that is examined: what `start` would be asked to do, and what its home holds."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from dgrpo.node.daemon.plan import Plan
from dgrpo.node.daemon.status import Status
from dgrpo.node.store.home import Home, Remembered, read_stored
from dgrpo.node.store.ledger import VERSION, Ledger, open_ledger
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.roster import Roster


@dataclass(frozen=True)
class Past:
    """What is in a used home."""

    roster: Roster
    round: int
    me: PeerId
    remembered: Remembered
    # Only of a running node.
    status: Status | None


@dataclass(frozen=True)
class Subject:
    # Its `founding` manifest is still the user's own, with paths, since those are to be checked.
    plan: Plan
    past: Past | None = None
    # Whether a node holds the home, if only one that is still starting.
    running: bool = False
    # Why `start` would refuse this home. The checks are then those of a fresh one.
    objection: Exception | None = None


def is_running(home: Home) -> bool:
    # Asking makes the lock's file.
    return (home.folder / "lock").exists() and home.is_running()


def read_past(home: Home) -> Past | None:
    if not home.ledger_file.exists():
        return None
    with _untouched_ledger(home) as ledger:
        if (genesis := ledger.genesis()) is None:
            return None
        chain = ledger.chain(genesis)
    status = read_stored(home.status_file, Status) if is_running(home) else None
    return Past(chain.roster, max(0, chain.height.round - 1), home.key().peer_id, home.remembered(), status)


@contextmanager
def _untouched_ledger(home: Home) -> Iterator[Ledger]:
    """Even a reader leaves SQLite's log and its index behind, unless it is told that nobody writes."""
    path = home.ledger_file.absolute()
    if not path.with_name(f"{path.name}-wal").exists():
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
            if database.execute("PRAGMA user_version").fetchone() == (VERSION,):
                yield Ledger(database)
                return
    with open_ledger(path, writable=False) as ledger:
        yield ledger
