"""Reads a ledger without writing beside it, so that its home may be read-only, a copy or another user's."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from dgrpo.node.errors import Halt, InputError
from dgrpo.node.store.home import Home
from dgrpo.node.store.ledger import VERSION, Ledger, open_ledger


@contextmanager
def reading_ledger(home: Home) -> Iterator[Ledger]:
    path = home.ledger_file
    if path.with_name(path.name + "-wal").exists():
        with open_ledger(path, writable=False) as ledger:
            yield ledger
        return
    # Nobody has it open. Even to read it, SQLite would make files beside it unless told that it is immutable.
    try:
        with closing(
            sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1&mode=ro", uri=True)
        ) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version != VERSION:
                raise InputError(f"{path} has format version {version}, and this dgrpo reads {VERSION}")
            yield Ledger(database)
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise Halt(f"cannot use the ledger {path}: {error}") from None
