"""Implements the `fusile` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from fusile import cache
from fusile.errors import FusileError
from fusile.tools.doctor import run_doctor
from fusile.version import VERSION


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fusile", description="A fusion compiler for PyTorch on NVIDIA GPUs.")
    parser.add_argument("--version", action="version", version=f"fusile {VERSION}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    commands.add_parser("demo", help="train a small transformer, check it against eager, and show what was fused")
    commands.add_parser("doctor", help="check the installation, and say how to fix what is wrong")
    about_cache = commands.add_parser("cache", help="show or clear the disk cache of compiled code")
    about_cache.add_argument("--clear", action="store_true", help="remove every entry, and no other file")
    given = parser.parse_args(arguments)

    # PyTorch warns on import if NumPy is missing, and nothing here needs it.
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    try:
        match given.command:
            case "demo":
                from fusile.tools.demo.run import run_demo

                run_demo()
            case "doctor":
                return 0 if run_doctor() else 1
            case "cache" if given.clear:
                _clear_cache()
            case "cache":
                _show_cache()
    except FusileError as error:
        print(f"fusile: error: {error}", file=sys.stderr)
        return 1
    return 0


def _show_cache() -> None:
    bound = cache.bound()
    rows: dict[str, list[cache.Entry]] = {kind: cache.entries(kind) for kind in cache.KINDS}
    rows["total"] = [entry for entries in rows.values() for entry in entries]
    print(f"Directory: {cache.directory()} (FUSILE_CACHE_DIR)")
    print(f"Bound: {bound // cache.MIB:,} MiB (FUSILE_CACHE_MB)\n")
    print(f"{'Kind':<8} {'Entries':>9} {'Bytes on disk':>15}")
    for kind, entries in rows.items():
        print(f"{kind:<8} {_count(entries):>9,} {sum(entry.size for entry in entries):>15,}")


def _clear_cache() -> None:
    entries = [entry for kind in cache.KINDS for entry in cache.entries(kind)]
    try:
        for entry in entries:
            entry.remove()
    except OSError as error:
        raise FusileError(f"could not clear the cache: {error}") from None
    print(f"Cleared {cache.directory()}. Entries: {_count(entries):,}. Bytes: {sum(e.size for e in entries):,}.")


def _count(entries: Sequence[cache.Entry]) -> int:
    return sum(not entry.is_partial for entry in entries)
