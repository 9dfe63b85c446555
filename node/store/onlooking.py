"""Looks into a home without writing to it, so that it may be read-only, a copy or another user's."""

import fcntl
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from dgrpo.node.errors import Halt, InputError
from dgrpo.node.store.home import Home
from dgrpo.node.store.ledger import VERSION, Ledger, open_ledger


def is_held(home: Home) -> bool:
    """Whether a process has the home's lock. A shared one never makes two onlookers see each other."""
    try:
        with (home.folder / "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except BlockingIOError:
        return True
    return False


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
