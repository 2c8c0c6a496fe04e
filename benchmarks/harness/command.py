"""What the command lines of all benchmarks have in common."""

import argparse
from collections.abc import Iterable
from typing import Protocol, TypeVar

from benchmarks.harness.workers import DEFAULT_PROCESSES


class Named(Protocol):
    @property
    def name(self) -> str: ...


_Case = TypeVar("_Case", bound=Named)


def add_case_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", default=[""], help="take the cases whose names contain one of these")
    parser.add_argument(
        "--jobs", type=int, default=DEFAULT_PROCESSES, help="processes that compile at once, and then time in turn"
    )


def chosen(cases: Iterable[_Case], only: list[str]) -> list[_Case]:
    return [case for case in cases if any(part in case.name for part in only)]
