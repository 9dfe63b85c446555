"""The chain of blocks and their contributions, in SQLite."""

import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dgrpo.node.errors import Halt, InputError
from dgrpo.node.swarm.blocks import Commit
from dgrpo.node.swarm.chain import Chain
from dgrpo.node.swarm.genesis import Genesis, decode_genesis
from dgrpo.node.swarm.messages import Height, Refused, Signed, parsed
from dgrpo.proto.v1 import swarm_pb2 as pb

VERSION = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE genesis (encoded BLOB NOT NULL);
CREATE TABLE commits (
    round INTEGER NOT NULL, pass INTEGER NOT NULL, encoded BLOB NOT NULL, PRIMARY KEY (round, pass));
-- The messages of the height being agreed, so that a restarted node keeps its word and its lock.
CREATE TABLE pending (id BLOB PRIMARY KEY, encoded BLOB NOT NULL);
-- This node's own measurements, as JSON.
CREATE TABLE summaries (round INTEGER PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE evaluations (round INTEGER PRIMARY KEY, json TEXT NOT NULL);
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def genesis(self) -> Genesis | None:
        row = self._database.execute("SELECT CAST(encoded AS BLOB) FROM genesis").fetchone()
        return decode_genesis(row[0]) if row else None

    def found(self, genesis: Genesis) -> None:
        with self._database:
            self._database.execute("INSERT INTO genesis VALUES (?)", (genesis.encoded,))

    def append(self, height: Height, commit: Commit) -> None:
        with self._database:
            encoded = commit.to_wire().SerializeToString()
            self._database.execute("INSERT INTO commits VALUES (?, ?, ?)", (*height, encoded))
            self._database.execute("DELETE FROM pending")

    def commits(self, start: Height) -> Iterator[pb.Commit]:
        query = "SELECT encoded FROM commits WHERE (round, pass) >= (?, ?) ORDER BY round, pass"
        for (encoded,) in self._database.execute(query, start):
            yield parsed(pb.Commit, encoded)

    def history(self, genesis: Genesis) -> Iterator[tuple[Chain, Commit, Chain]]:
        """Each commit, checked again, with the chain before and after it."""
        chain = Chain.founded(genesis)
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
            except (Refused, sqlite3.DatabaseError) as cause:
                raise damaged(chain.height.round, cause) from None
            yield chain, commit, following
            chain = following

    def chain(self, genesis: Genesis) -> Chain:
        last = deque(self.history(genesis), maxlen=1)
        return last[0][2] if last else Chain.founded(genesis)

    def keep_pending(self, messages: Iterable[Signed]) -> None:
        rows = [(message.id, message.to_wire().SerializeToString()) for message in messages]
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO pending VALUES (?, ?)", rows)

    def pending(self) -> list[pb.Signed]:
        rows = self._database.execute("SELECT encoded FROM pending ORDER BY rowid")
        return [parsed(pb.Signed, encoded) for (encoded,) in rows]

    def record_summary(self, round_number: int, json: str) -> None:
        with self._database:
            self._database.execute("INSERT OR REPLACE INTO summaries VALUES (?, ?)", (round_number, json))

    def summaries(self, after: int = 0) -> Iterator[str]:
        query = "SELECT json FROM summaries WHERE round > ? ORDER BY round"
        return (json for (json,) in self._database.execute(query, (after,)))

    def record_evaluation(self, round_number: int, json: str) -> None:
        with self._database:
            self._database.execute("INSERT OR REPLACE INTO evaluations VALUES (?, ?)", (round_number, json))

    def evaluations(self) -> dict[int, str]:
        return dict(self._database.execute("SELECT round, json FROM evaluations ORDER BY round"))


def damaged(round_number: int, cause: object) -> Halt:
    return Halt(f"the ledger is damaged at round {round_number}: {cause}")


@contextmanager
def open_ledger(path: Path) -> Iterator[Ledger]:
    try:
        with closing(sqlite3.connect(path)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                database.execute("PRAGMA journal_mode = WAL")
                database.executescript(_SCHEMA)
            elif version != VERSION:
                raise InputError(f"{path} has format version {version}, and this dgrpo reads {VERSION}")
            # A vote that was sent must survive a power cut, or the node could sign another.
            database.execute("PRAGMA synchronous = FULL")
            yield Ledger(database)
    except sqlite3.Error as error:
        raise Halt(f"cannot use the ledger {path}: {error}") from None
