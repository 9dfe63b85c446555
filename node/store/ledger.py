"""The chain of blocks and their contributions, in SQLite."""

import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import TypeAdapter

from dgrpo.node.errors import Halt, InputError
from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.chain.states import decode_state, encode_state, is_state_vouched
from dgrpo.node.protocol.consensus.blocks import Commit
from dgrpo.node.protocol.membership.genesis import Genesis, decode_genesis
from dgrpo.node.protocol.messages.signed import Height, Signed
from dgrpo.node.protocol.messages.wire import Refused, parsed
from dgrpo.node.protocol.storage import SyncPoint
from dgrpo.node.protocol.sync.offers import Offer
from dgrpo.node.protocol.sync.trust import Trust
from dgrpo.node.store.files import FREE_SPACE, replacing
from dgrpo.proto.v1 import swarm_pb2 as pb

VERSION = 1

SCHEMA = f"""
BEGIN;
CREATE TABLE genesis (encoded BLOB NOT NULL);
CREATE TABLE commits (
    round INTEGER NOT NULL, pass INTEGER NOT NULL, encoded BLOB NOT NULL, PRIMARY KEY (round, pass));
-- Sync points: the chain at the start of some rounds, and the weights' file, if others may start from it.
CREATE TABLE landmarks (round INTEGER PRIMARY KEY, state BLOB NOT NULL, file TEXT);
-- The messages of the height being agreed, so that a restarted node keeps its word and its lock.
CREATE TABLE pending (id BLOB PRIMARY KEY, encoded BLOB NOT NULL);
-- This node's own measurements, as JSON.
CREATE TABLE summaries (round INTEGER PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE evaluations (round INTEGER PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE pruned (first_round INTEGER NOT NULL);
INSERT INTO pruned VALUES (0);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_TRUST = TypeAdapter(Trust)

# SQLite's result codes. The plain error is that of a missing table.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_NO_SPACE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


class DamagedLedger(Halt):
    """The ledger's contents are at fault, and not the disk, so trying again cannot help."""


class EmptyLedger(DamagedLedger):
    """The ledger has no founding record, which is a fault only in a home that has been in a swarm."""


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def require_whole(self) -> None:
        """Raise if any page is missing or malformed. It reads the whole file."""
        (verdict,) = self._database.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise DamagedLedger(f"the ledger is damaged ({verdict.splitlines()[-1]})")

    def genesis(self) -> Genesis | None:
        row = self._database.execute("SELECT CAST(encoded AS BLOB) FROM genesis").fetchone()
        return decode_genesis(row[0] or b"") if row else None

    def found(self, genesis: Genesis) -> None:
        with self._database:
            self._database.execute("INSERT INTO genesis VALUES (?)", (genesis.encoded,))

    def append(self, chain: Chain, commit: Commit, file: str | None = None) -> None:
        """Add a commit. `file` has the weights that it vouches for, and makes its round a sync point."""
        round_number, every = chain.height.round, chain.manifest.snapshot_every
        with self._database:
            encoded = commit.to_wire().SerializeToString()
            self._database.execute("INSERT INTO commits VALUES (?, ?, ?)", (*chain.height, encoded))
            self._database.execute("DELETE FROM pending")
            # One without a file still saves reading the whole ledger on starting.
            if file or (not chain.refill and round_number > 1 and (round_number - 1) % every == 0):
                self._keep_sync_point(chain, file)

    def start_from(self, offer: Offer, file: str | None) -> None:
        """Start again from an offer. The commits so far are forgotten, since those after them are skipped."""
        with self._database:
            for table in ("commits", "pending", "landmarks"):
                self._database.execute(f"DELETE FROM {table}")
            self._keep_sync_point(offer.chain, file)
            self._database.execute("UPDATE pruned SET first_round = ?", (offer.chain.height.round,))

    def copy_to(self, path: Path) -> None:
        with replacing(path) as draft, closing(sqlite3.connect(draft)) as copy:
            self._database.backup(copy)

    def prune(self, before: int) -> None:
        """Delete what is older than the last sync point that is not after this round."""
        query = "SELECT max(round) FROM landmarks WHERE round <= ?"
        (first,) = self._database.execute(query, (before,)).fetchone()
        if first and first > self.first_round():
            with self._database:
                for table in ("commits", "landmarks", "summaries"):
                    self._database.execute(f"DELETE FROM {table} WHERE round < ?", (first,))
                self._database.execute("UPDATE pruned SET first_round = ?", (first,))
                # Earlier releases kept every change of the roster, which no peer asks for now.
                self._database.execute("DROP TABLE IF EXISTS handovers")

    def first_round(self) -> int:
        """Return the oldest round whose commits are here, or 0 if the ledger is whole."""
        return int(self._database.execute("SELECT first_round FROM pruned").fetchone()[0])

    def sync_points(self, most: int = -1) -> list[SyncPoint]:
        """Return the sync points that have weights, the newest first. A negative `most` is no limit."""
        query = "SELECT round, file FROM landmarks WHERE file NOT NULL ORDER BY round DESC LIMIT ?"
        return list(map(SyncPoint._make, self._database.execute(query, (most,))))

    def proven_commit(self, round_number: int) -> pb.ProvenCommit:
        """Return a sync point's commit, with the state before it."""
        (state,) = self._database.execute(
            "SELECT state FROM landmarks WHERE round = ?", (round_number,)
        ).fetchone()
        return pb.ProvenCommit(state=state, commit=next(self.commits(Height(round_number)), None))

    def trust(self) -> Trust | None:
        """Return whose word this node takes, if that has been stored."""
        if not self._database.execute("SELECT 1 FROM sqlite_master WHERE name = 'trust'").fetchone():
            return None
        (json,) = self._database.execute("SELECT json FROM trust").fetchone()
        try:
            return _TRUST.validate_json(json)
        except ValueError:
            raise damaged(self.first_round(), "its trusted roster is unreadable") from None

    def keep_trust(self, trust: Trust) -> None:
        with self._database:
            self._database.execute("BEGIN")
            # Made here, since the ledgers of earlier releases lack it.
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS trust (id INTEGER PRIMARY KEY, json TEXT NOT NULL)"
            )
            self._database.execute(
                "INSERT OR REPLACE INTO trust VALUES (0, ?)", (_TRUST.dump_json(trust).decode(),)
            )

    def commits(self, start: Height) -> Iterator[pb.Commit]:
        """Yield the commits from a height on, unchecked."""
        query = "SELECT encoded FROM commits WHERE (round, pass) >= (?, ?) ORDER BY round, pass"
        for (encoded,) in self._database.execute(query, start):
            yield parsed(pb.Commit, encoded)

    def history(self, genesis: Genesis, since: int = 0) -> Iterator[tuple[Chain, Commit, Chain]]:
        """Yield each commit from a round on, checked again, with the chain before and after it."""
        chain = self._sync_point_chain(genesis, since)
        # One query each, so that no read stays open while the caller writes.
        query = "SELECT round, pass, CAST(encoded AS BLOB) FROM commits WHERE (round, pass) >= (?, ?) "
        while True:
            try:
                row = self._database.execute(query + "ORDER BY round, pass LIMIT 1", chain.height).fetchone()
                if row is None:
                    return
                if row[:2] != chain.height:
                    raise damaged(chain.height.round, "its commit is missing")
                commit = chain.read_commit(parsed(pb.Commit, row[2]))
                # No signature covers the bytes between the signed parts.
                if commit.to_wire().SerializeToString() != row[2]:
                    raise damaged(chain.height.round, "its commit has stray bytes")
                following = chain.after(commit.block)
                if not is_state_vouched(chain, commit.block):
                    raise damaged(chain.height.round, "too few members vouch for a chain's state")
            except (Refused, sqlite3.DatabaseError) as cause:
                raise damaged(chain.height.round, cause) from None
            if chain.height.round >= since:
                yield chain, commit, following
            chain = following

    def chain(self, genesis: Genesis) -> Chain:
        """Return the chain after the last commit."""
        (since,) = self._database.execute("SELECT coalesce(max(round), 0) FROM landmarks").fetchone()
        last = deque(self.history(genesis, since), maxlen=1)
        return last[0][2] if last else self._sync_point_chain(genesis, since)

    def keep_pending(self, messages: Iterable[Signed]) -> None:
        """Store messages of the open height."""
        rows = [(message.id, message.to_wire().SerializeToString()) for message in messages]
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO pending VALUES (?, ?)", rows)

    def pending(self) -> list[pb.Signed]:
        """Return the stored messages of the open height, in the order in which they were admitted."""
        rows = self._database.execute("SELECT encoded FROM pending ORDER BY rowid")
        return [parsed(pb.Signed, encoded) for (encoded,) in rows]

    def record_summary(self, round_number: int, json: str) -> None:
        with self._database:
            self._database.execute("INSERT OR REPLACE INTO summaries VALUES (?, ?)", (round_number, json))

    def summaries(self, after: int = 0) -> Iterator[str]:
        """Yield the JSON of each round's summary after a round."""
        query = "SELECT round, CAST(json AS BLOB) FROM summaries WHERE round > ? ORDER BY round"
        for round_number, json in self._database.execute(query, (after,)).fetchall():
            try:
                yield json.decode()
            except (UnicodeDecodeError, AttributeError):
                raise damaged(round_number, "its summary is unreadable") from None

    def record_evaluation(self, round_number: int, json: str) -> None:
        with self._database:
            self._database.execute("INSERT OR REPLACE INTO evaluations VALUES (?, ?)", (round_number, json))

    def evaluations(self) -> dict[int, str]:
        return dict(self._database.execute("SELECT round, json FROM evaluations ORDER BY round"))

    def keep_note(self, name: str, json: str) -> None:
        """Store something to show the operator, in place of any note of that name. No note is pruned."""
        with self._database:
            self._database.execute("BEGIN")
            # Made here, since the ledgers of earlier releases lack it.
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, json TEXT NOT NULL)"
            )
            self._database.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", (name, json))

    def notes(self) -> dict[str, bytes]:
        """Return each note's JSON, by its name."""
        if not self._database.execute("SELECT 1 FROM sqlite_master WHERE name = 'notes'").fetchone():
            return {}
        return dict(self._database.execute("SELECT name, CAST(json AS BLOB) FROM notes"))

    def _keep_sync_point(self, chain: Chain, file: str | None) -> None:
        row = (chain.height.round, encode_state(chain), file)
        self._database.execute("INSERT OR REPLACE INTO landmarks VALUES (?, ?, ?)", row)

    def _sync_point_chain(self, genesis: Genesis, latest: int) -> Chain:
        query = (
            "SELECT round, CAST(state AS BLOB) FROM landmarks WHERE round <= ? ORDER BY round DESC LIMIT 1"
        )
        row = self._database.execute(query, (max(latest, self.first_round()),)).fetchone()
        try:
            return decode_state(row[1], genesis) if row else Chain.founded(genesis)
        except Refused as cause:
            raise damaged(row[0], cause) from None


def damaged(round_number: int, cause: object) -> Halt:
    return DamagedLedger(f"the ledger is damaged at round {round_number}: {cause}")


@contextmanager
def open_ledger(path: Path, *, writable: bool = True, immutable: bool = False) -> Iterator[Ledger]:
    try:
        address = f"{path.absolute().as_uri()}?mode={'rwc' if writable else 'ro'}&immutable={immutable:d}"
        with closing(sqlite3.connect(address, uri=True)) as database:
            # A vote that was sent must survive a power cut, or the node could sign another.
            database.execute("PRAGMA synchronous = FULL")
            # For macOS. It covers the log's checkpoints too.
            database.execute("PRAGMA fullfsync = ON")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version == 0 and writable:
                database.execute("PRAGMA journal_mode = WAL")
                database.executescript(SCHEMA)
            elif version == 0:
                raise EmptyLedger(f"the ledger {path} is empty")
            elif version != VERSION:
                raise InputError(f"{path} has format version {version}, and this dgrpo reads {VERSION}")
            yield Ledger(database)
    except (sqlite3.Error, UnicodeDecodeError) as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
        kind = DamagedLedger if code & 0xFF in _DAMAGE else Halt
        remedy = f"; {FREE_SPACE}" if code in _NO_SPACE else ""
        raise kind(f"cannot use the ledger {path}: {error}{remedy}") from None
