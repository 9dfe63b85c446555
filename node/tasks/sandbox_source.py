"""Rewrites a program for the sandbox: its loops count their steps, and its imports find our modules.

The text is scanned in linear time and never parsed: CPython's parser is not safe on a peer's text, and
its grammar differs between members. Safety does not rest on this file. A program that slips past the
counter meets the time limit.

Work inside builtins, f-strings, `exec` or recursion is not counted.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

MAX_STEPS = 20_000

# Calling an undefined name asks the host, which ends the program in a way that `except` cannot catch.
_COUNTER = """\
_sandbox_map, _sandbox_steps = map, 0
def _sandbox_step(value):
    global _sandbox_steps
    _sandbox_steps += 1
    if _sandbox_steps > {max_steps}:
        _sandbox_out_of_steps()
    return value
"""

_CALC = {
    "add": "lambda a, b: a + b",
    "sub": "lambda a, b: a - b",
    "mul": "lambda a, b: a * b",
    "div": "lambda a, b: a / b",
}
OPERATOR = {
    "add": "lambda a, b: a + b",
    "sub": "lambda a, b: a - b",
    "mul": "lambda a, b: a * b",
    "truediv": "lambda a, b: a / b",
    "floordiv": "lambda a, b: a // b",
    "mod": "lambda a, b: a % b",
    "pow": "lambda a, b: a ** b",
    "neg": "lambda a: -a",
}

# A string needs no closing quote here, so that no match fails and is tried again further on.
_NOT_CODE = re.compile(
    r"""
    (?P<string> (?P<triple>'{3}|"{3}) (?: \\. | (?!(?P=triple)). )*+ (?P=triple)?
              | (?P<quote>['"]) (?: \\. | (?!(?P=quote))[^\n] )*+ (?P=quote)? )
    | \#[^\n]* | \\\n
    """,
    re.VERBOSE | re.DOTALL,
)
_LOOP_TOKEN = re.compile(r"\b(?:while|for|in|if)\b|:(?!=)|[()\[\]{}]")
_IMPORT = re.compile(
    r"(?:^|(?<=[\n;:]))[ \t]*+"
    r"(?P<statement>(?:from[ \t]++(?P<module>\w++)[ \t]++)?import\b[ \t]*+"
    r"(?:\((?P<bracketed>[\w\s,]*+)\)|(?P<names>[\w \t,.*]++)))"
)

# For each module, the source of each of its attributes.
Modules = Mapping[str, Mapping[str, str]]


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


def rewritten(source: str, calc_names: Collection[str]) -> str:
    """Return a program that prints what `source` does, and needs nothing from the host."""
    return with_modules(source, {"operator": OPERATOR, **dict.fromkeys(calc_names, _CALC)}, MAX_STEPS)


def code_only(source: str) -> str:
    """Return ASCII text of the same length, with the strings and comments blanked out."""
    code = _NOT_CODE.sub(lambda match: ('"' if match["string"] else " ") * len(match[0]), source)
    # Which other characters count as letters depends on the member's Python version.
    return re.sub(r"[^\x00-\x7f]", "_", code)


def with_modules(source: str, modules: Modules, max_steps: int) -> str:
    """Return the program with its loops limited to `max_steps` in all, and these modules to import."""
    code = code_only(source)
    loop_edits = list(_loop_edits(code))
    pieces, position = [], 0
    for edit in sorted([*loop_edits, *_import_edits(code, modules)], key=lambda edit: edit.start):
        pieces += [source[position : edit.start], edit.text]
        position = edit.end
    body = "".join(pieces) + source[position:]
    # Compiling these takes longer than most programs run, so each is left out unless it is used.
    definitions = [_COUNTER.format(max_steps=max_steps)] if loop_edits else []
    definitions += [_definition(name, modules[name]) for name in modules if _stand_in(name) in body]
    # A final expression's value would be copied into the node.
    return "".join([*definitions, body, "\n\npass"])


def _loop_edits(code: str) -> Iterator[_Edit]:
    """Pass each `while` condition, and each item of a `for`, through the counter."""
    # For each open bracket, the part of a loop's header that the scan is in.
    parts: list[str | None] = [None]
    for token in _LOOP_TOKEN.finditer(code):
        word, start, end = token[0], token.start(), token.end()
        ends_comprehension = len(parts) > 1 and word in ("if", "for", ")", "]", "}")
        if parts[-1] == "counted" and (word == ":" or ends_comprehension):
            yield _Edit(start, start, ")) ")
            parts[-1] = None
        if word in ("(", "[", "{"):
            parts.append(None)
        elif word in (")", "]", "}") and len(parts) > 1:
            parts.pop()
        elif word == "for":
            parts[-1] = "target"
        elif word == "while":
            yield _Edit(end, end, " _sandbox_step((")
            parts[-1] = "counted"
        elif word == "in" and parts[-1] == "target":
            yield _Edit(end, end, " _sandbox_map(_sandbox_step, (")
            parts[-1] = "counted"


def _import_edits(code: str, modules: Modules) -> Iterator[_Edit]:
    """Turn imports of `modules` into assignments. The interpreter deals with every other import."""
    for match in _IMPORT.finditer(code):
        module = match["module"]
        names = match["names"] or match["bracketed"].rstrip().removesuffix(",")
        clauses = [clause.split() for clause in names.split(",")]
        if module in modules and clauses == [["*"]]:
            clauses = [[function] for function in modules[module]]
        if not all(len(words) == 1 or (len(words) == 3 and words[1] == "as") for words in clauses):
            continue
        if module is None:
            statements = [
                f"{words[-1]} = {_stand_in(words[0])}" if words[0] in modules else f"import {' '.join(words)}"
                for words in clauses
            ]
        elif module in modules and all(words[0] in modules[module] for words in clauses):
            statements = [f"{words[-1]} = {_stand_in(module)}.{words[0]}" for words in clauses]
        else:
            continue
        yield _Edit(*match.span("statement"), "; ".join(statements) + " ")


def _stand_in(module: str) -> str:
    return f"_sandbox_module_{module}"


def _definition(module: str, functions: Mapping[str, str]) -> str:
    lines = [f"    {name} = {function}\n" for name, function in functions.items()]
    return f"class {_stand_in(module)}:\n{''.join(lines)}"
