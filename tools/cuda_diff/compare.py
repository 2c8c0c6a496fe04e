"""Compares what two versions generate for one case, ignoring comments and the names of variables."""

import ast
import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest

_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
# A type, a space and a name, as in `const float* in0,` or `Packed<bf16, 8> t1;`. An operator has a space on its left.
_DECLARATION = re.compile(r"(?<!\breturn)(?<!\belse)(?<=[\w>])(?<! >)(?<! >>)[*&]* +([A-Za-z_]\w*)(?= =|[;,)\[])")
_KERNEL_NAME = re.compile(r"__global__[^{;]*?\b(?!__)(\w+)\(")
_TYPE_WORDS = frozenset(["char", "short", "int", "long", "unsigned", "float", "double", "const"])
_WORD = re.compile(r"(?<!Idx\.)(?<!Dim\.)\b[A-Za-z_]\w*")  # the x of threadIdx.x is not a variable


@dataclass
class Listing:
    """The text that one version generates for one case."""

    kernels: list[str] = field(default_factory=list)  # in the order of their first launches
    launches: list[str] = field(default_factory=list)
    host_programs: list[str] = field(default_factory=list)
    headers: list[str] = field(default_factory=list)
    failure: str = ""


def canonical_cuda(text: str) -> str:
    """Drop the comments, and number the names that the text declares in the order in which they appear.

    `float t3 = expf(t1);` may become `float $5 = expf($4);`. A name that is declared elsewhere stays, since
    otherwise a kernel that calls `logf` in the place of `expf` would pass for the same.
    """
    code = _STRING_OR_COMMENT.sub(lambda match: match[1] or "", text)
    declared = {*_DECLARATION.findall(code), *_KERNEL_NAME.findall(code)} - _TYPE_WORDS
    return "\n".join(line.strip() for line in _numbered(code, declared).splitlines() if line.strip())


def canonical_python(text: str) -> str:
    """Drop the comments of a host program, and number its arguments and variables."""
    tree = ast.parse(text)
    assigned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    arguments = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    return _numbered(ast.unparse(tree), assigned | arguments)


def differences(old: Listing, new: Listing, renamed: Mapping[str, str]) -> dict[str, str]:
    """Return a unified diff for each part that differs, under a title such as "kernel 2"."""
    if old.failure or new.failure:
        sides = [side for side, listing in (("old", old), ("new", new)) if listing.failure]
        return {f"the {' and the '.join(sides)} version failed": old.failure + new.failure}

    def with_new_names(text: str) -> str:
        """A host program knows the helper `allocate` as `_allocate_0`, so underscores end a name too."""
        for before, after in renamed.items():
            text = re.sub(rf"\b{re.escape(before)}\b|(?<=\b_){re.escape(before)}(?=_\d+\b)", after, text)
        return text

    found = {"launches": _diff("\n".join(old.launches), "\n".join(new.launches))}
    parts: list[tuple[str, list[str], list[str], Callable[[str], str]]] = [
        ("kernel", old.kernels, new.kernels, canonical_cuda),
        ("host program", old.host_programs, new.host_programs, canonical_python),
        ("header", old.headers, new.headers, canonical_cuda),
    ]
    for part, old_texts, new_texts, canonical in parts:
        for number, (before, after) in enumerate(zip_longest(map(with_new_names, old_texts), new_texts, fillvalue="")):
            if numbered := _diff(canonical(before), canonical(after)):
                # One new variable shifts the numbers of all later ones. Then the texts as written differ less.
                found[f"{part} {number}"] = min(_diff(before, after), numbered, key=lambda diff: diff.count("\n"))
    return {title: diff for title, diff in found.items() if diff}


def _numbered(code: str, names: Iterable[str]) -> str:
    declared = set(names)
    in_order = dict.fromkeys(word for word in _WORD.findall(code) if word in declared)
    numbers = {name: f"${number}" for number, name in enumerate(in_order)}
    return _WORD.sub(lambda match: numbers.get(match[0], match[0]), code)


def _diff(before: str, after: str) -> str:
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm=""))
    return "\n".join(lines[2:])  # the first two would name the files
