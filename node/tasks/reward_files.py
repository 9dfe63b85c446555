"""Imports the files that `--reward` names, and finds the reward functions in them.

Only this machine's user names a file. A manifest holds the names of functions, which choose among those.
"""

import ast
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from importlib import invalidate_caches
from importlib.machinery import PathFinder
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from dgrpo.node.errors import InputError, first_line
from dgrpo.node.paths import user_path
from dgrpo.node.tasks.reward_function import SIGNATURES, RewardFunction, has_reward_signature, parameters_of

MAX_BYTES = 2**22
# The folders of reward files that have been put on `sys.path`, the latest first.
_added_folders: list[str] = []


@dataclass(frozen=True)
class RewardFile:
    """A Python file on this machine, and the functions that its user named in it, if any."""

    path: Path
    names: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.path}:{','.join(self.names)}" if self.names else str(self.path)


def reward_files(typed: Iterable[str | Path] | None) -> tuple[RewardFile, ...]:
    """Parse `FILE[:NAME,...]` flags. The files are not read yet."""
    files = []
    for text in map(str, typed or ()):
        path, colon, rest = text.rpartition(":")
        names = tuple(name.strip() for name in rest.split(","))
        if not (colon and all(map(str.isidentifier, names))) or user_path(text).is_file():
            path, names = text, ()
        files.append(RewardFile(user_path(path).absolute(), names))
    return tuple(files)


def function_names(files: Sequence[RewardFile], current: Sequence[str] = ()) -> list[str]:
    """Return the functions that these files stand for: `current` if they are copies of those."""
    if holds_functions(files, current):
        return list(current)
    return [name for file in files for name in file.names or [_only_function(file)]]


def holds_functions(files: Sequence[RewardFile], names: Sequence[str]) -> bool:
    """Return whether the files have these functions, and no file or name is left over."""
    offered = [offered_functions(file).keys() for file in files]
    named = {name for file in files for name in file.names}
    is_each_used = all(each & set(names) for each in offered)
    return bool(names) and is_each_used and named <= set(names) <= set().union(*offered)


def load_functions(names: Sequence[str], files: Sequence[RewardFile]) -> list[RewardFunction]:
    """Return the functions that a manifest names, or raise an InputError that says which is missing."""
    if files and not names:
        raise InputError("this swarm uses no reward function, so leave out --reward")
    if unused := [name for file in files for name in file.names if name not in names]:
        raise InputError(f"--reward names {unused[0]}, but this swarm scores with {', '.join(names)}")
    if idle := [file.path for file in files if not offered_functions(file).keys() & set(names)]:
        raise InputError(f"this swarm scores with {', '.join(names)}, and {idle[0]} has no such function")
    functions = []
    for name in names:
        found = {file.path: offered[name] for file in files if name in (offered := offered_functions(file))}
        if not found:
            where = f", which is not in {' or '.join(str(each.path) for each in files)}" if files else ""
            raise InputError(
                f"this swarm scores with the reward function {name!r}{where}; "
                "get a copy of its file, read it, and name it with --reward"
            )
        if len(found) > 1:
            raise InputError(f"{' and '.join(map(str, found))} both have a function {name}; rename one")
        path, function = found.popitem()
        functions.append(RewardFunction(name, function, path, file_digest(path)))
    return functions


def reads_tokens(file: RewardFile) -> bool:
    """Return whether a file's functions may read the tokens of a completion."""
    named = any("completion_ids" in parameters_of(each) for each in offered_functions(file).values())
    return named or any("completion_ids" in text for text in sources_of(file.path).values())


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's text and that of the modules beside it that it imports.

    Line ends and a byte-order mark do not count.
    """
    return sha256("\0".join(sources_of(path).values()).encode()).hexdigest()


def sources_of(path: Path) -> dict[Path, str]:
    """Return the text of a file, and then of the modules beside it that it imports, at any remove."""
    sources, due = {}, [path]
    while due:
        if (file := due.pop(0)) not in sources:
            sources[file] = _source(file)
            due += _imported_files(_parsed(file, sources[file]), path.parent)
    return sources


def libraries_of(path: Path) -> set[str]:
    """Return the top-level modules that a file imports, itself or through the modules beside it."""
    return {top for file, text in sources_of(path).items() for top in _imported_modules(_parsed(file, text))}


def _imported_files(tree: ast.Module, folder: Path) -> Iterator[Path]:
    libraries = [each for each in sys.path if Path(each).absolute() != folder and each not in _added_folders]
    for top in _imported_modules(tree):
        if not PathFinder.find_spec(top, libraries):
            yield from filter(Path.is_file, [folder / f"{top}.py", *sorted((folder / top).rglob("*.py"))])


def _imported_modules(tree: ast.Module) -> Iterator[str]:
    """Yield the top-level modules that the code imports, apart from Python's own and dgrpo."""
    for node in ast.walk(tree):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules = [node.module]
        for top in (module.partition(".")[0] for module in modules):
            if top not in {"dgrpo", *sys.stdlib_module_names}:
                yield top


def _only_function(file: RewardFile) -> str:
    names = list(offered_functions(file))
    if not names:
        raise InputError(f"{file.path} has no reward function; write one as {SIGNATURES}")
    if len(names) > 1:
        raise InputError(
            f"{file.path} has several reward functions; name those to use, "
            f"as in --reward {file.path.name}:{','.join(names)}"
        )
    return names[0]


def offered_functions(file: RewardFile) -> dict[str, Any]:
    """Return the functions that were named or, if none was, the public ones with a reward's signature."""
    members = vars(_module(file.path, file_digest(file.path)))
    rewards = {name: each for name, each in members.items() if name[0] != "_" and has_reward_signature(each)}
    for name in file.names:
        if not callable(members.get(name)):
            others = f"; it has {', '.join(rewards)}" if rewards else ""
            raise InputError(f"{file.path} has no function {name}{others}")
    return {name: members[name] for name in file.names} or rewards


@cache
def _module(path: Path, digest: str) -> ModuleType:
    """Run a file, once for each version of it."""
    module = ModuleType(f"dgrpo_reward_{digest[:16]}")
    # Standard output is for results.
    vars(module).update(__file__=str(path), print=_print_to_stderr)
    sys.modules[module.__name__] = module
    if beside := list(sources_of(path))[1:]:
        _make_importable(
            path.parent, {each.relative_to(path.parent).parts[0].removesuffix(".py") for each in beside}
        )
    try:
        exec(compile(_parsed(path, _source(path)), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [
            each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)
        ]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(f"cannot import {where}: {type(error).__name__}: {first_line(error)}") from error
    return module


def _make_importable(folder: Path, modules: Collection[str]) -> None:
    """Have these modules imported afresh from this folder, which comes after the libraries."""
    for name in [name for name in sys.modules if name.partition(".")[0] in modules]:
        del sys.modules[name]
    _added_folders.insert(0, str(folder))
    sys.path[:] = [*(each for each in sys.path if each not in _added_folders), *dict.fromkeys(_added_folders)]
    invalidate_caches()


def _print_to_stderr(*values: object, **options: Any) -> None:
    options.setdefault("file", sys.stderr)
    print(*values, **options)


def _source(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"--reward: cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes")
    try:
        return decode_source(data)
    except (SyntaxError, UnicodeDecodeError):
        raise InputError(f"{path} is not Python in UTF-8; save it again as UTF-8") from None


def _parsed(path: Path, source: str) -> ast.Module:
    try:
        return ast.parse(source, path)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"cannot import {path}: {first_line(error)}") from None
