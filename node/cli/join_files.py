"""Chooses the names under which a joiner keeps its copies of the inviter's files."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePath


@dataclass(frozen=True)
class Copy:
    """A file or folder to send. `name` is the inviter's for it, and `save_as` the joiner's path."""

    name: str
    save_as: str
    holds: str


class JoinFolder:
    """The joiner's folder, in which no two copies get one name, even where letter case does not count."""

    def __init__(self) -> None:
        self.copies: list[Copy] = []
        # What each name at the top of the folder is a copy of.
        self._sources: dict[str, Path | None] = {}

    def add(self, source: Path | None, name: str, holds: str) -> str:
        """Add a copy whose name does not matter, and return its path as a flag takes it."""
        plain = _plain(name)
        choices = (f"{number}-{plain}" if number > 1 else plain for number in count(1))
        save_as = next(each for each in choices if self._is_free(each, source))
        self._sources[save_as.casefold()] = source
        self._list(Copy(name, save_as, holds))
        return _as_argument(save_as)

    def add_with_modules(self, file: Path, holds: str, modules: Mapping[Path, str]) -> str:
        """Add a Python file and the modules beside it, whose names must stay. Return the file's path.

        `modules` says what each file or folder holds. If one's name is taken, all go into a subfolder.
        """
        if all(self._is_free(each.name, each) for each in modules):
            self._sources |= {each.name.casefold(): each for each in modules}
            folder, argument = "", self.add(file, file.name, holds)
        else:
            choices = (f"reward-{number}" for number in count(2))
            folder = next(each for each in choices if self._is_free(each, None))
            self._sources[folder] = None
            argument = f"{folder}/{_plain(file.name)}"
            self._list(Copy(file.name, argument, holds))
        for module, held in modules.items():
            self._list(Copy(module.name, str(PurePath(folder, module.name)), held))
        return argument

    def _is_free(self, name: str, source: Path | None) -> bool:
        key = name.casefold()
        return key not in self._sources or (source is not None and self._sources[key] == source)

    def _list(self, copy: Copy) -> None:
        if all(each.save_as != copy.save_as for each in self.copies):
            self.copies.append(copy)


def _plain(name: str) -> str:
    """Return a name that survives being pasted and stays inside the folder. A label may be a peer's text."""
    plain = "".join(each if each.isprintable() and each != "/" else "_" for each in name)
    # `--judge` strips its values.
    return plain + "_" if plain.endswith(" ") or not plain.strip(".") else plain


def _as_argument(name: str) -> str:
    """Return the name so that it is not read as a flag, a user's home or a name on the hub."""
    return name if name[0].isalnum() and ":" not in name else f"./{name}"
