"""Implements the disk cache of compiled code. A damaged or unusable cache only costs a recompilation."""

import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar, get_args

from fusile.errors import ToolchainError
from fusile.ir.expr import ceil_div
from fusile.version import VERSION

Kind = Literal["cubin", "emulator", "plan", "graph"]
KINDS: tuple[Kind, ...] = get_args(Kind)

MIB = 1 << 20
_DEFAULT_MIB = 2048
_BLOCK = 4096  # the least space that a file takes on most disks
_TRIMS = 128  # The cache is trimmed about this many times while as many bytes as its bound are stored.
# A trim keeps this fraction of the bound. The chance that the rest fills up before the next trim is exp(-_TRIMS / 8),
# or 1e-7.
_KEPT = 7 / 8
_ABANDONED_SECONDS = 3600
_CHECKSUM_BYTES = 64
_SCRATCH_BYTES = 8 * MIB  # far more than one build writes

# The directory may hold other things. Only files with such a name, in a kind's folder, are ever deleted.
_OWN = re.compile(r"(?P<entry>[0-9a-f]{64})(\.sha256)?(?P<partial>\.\w+\.partial)?")

_T = TypeVar("_T")


@dataclass(frozen=True)
class Entry:
    """An `Entry` is a cached file with its checksum, or a temporary file that a process has not finished writing."""

    files: tuple[str, ...]
    size: int  # on disk
    used: float  # when it was last stored or loaded
    is_partial: bool

    def remove(self) -> None:
        for file in self.files:
            Path(file).unlink(missing_ok=True)


def directory() -> Path:
    """Return the cache's directory, according to the current environment."""
    if chosen := os.environ.get("FUSILE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fusile").absolute()


def bound() -> int:
    """Return the number of bytes that the cache may take, according to the current environment."""
    given = os.environ.get("FUSILE_CACHE_MB") or str(_DEFAULT_MIB)
    if not re.fullmatch(r"[1-9][0-9]{0,11}", given):
        raise ToolchainError(
            f"FUSILE_CACHE_MB is {given!r}; set it to a positive whole number of MiB, or unset it for {_DEFAULT_MIB}."
        )
    return int(given) * MIB


def keeps_graphs() -> bool:
    """Return whether whole compiled graphs are cached, and not only kernels, according to the current environment."""
    given = os.environ.get("FUSILE_CACHE_GRAPHS") or "1"
    if given not in ("0", "1"):
        raise ToolchainError(f"FUSILE_CACHE_GRAPHS is {given!r}; set it to 0 or 1, or unset it for 1.")
    return given == "1"


def cached_bytes(kind: Kind, key: Sequence[str], make: Callable[[], bytes]) -> bytes:
    """Return the bytes stored under `key`, or call `make` and store them. `key` must cover all that they depend on."""
    return _fetch(kind, key, make)[0]


def load(kind: Kind, key: Sequence[str]) -> bytes | None:
    """Return the bytes stored under `key`, or None if the cache has no sound entry for it."""
    return _load(directory() / kind / _name(key))


def store(kind: Kind, key: Sequence[str], content: bytes) -> None:
    """Store `content` under `key`, in place of any earlier entry. Nothing happens if the cache cannot be written."""
    _store(directory() / kind / _name(key), content, bound())


def cached_file(kind: Kind, key: Sequence[str], make: Callable[[], bytes], use: Callable[[Path], _T]) -> _T:
    """Like `cached_bytes`, but pass `use` the path of a private file with the content, and return its result.

    The file may not outlive the call. Another process can remove an entry at any moment, so if `use` raises an OSError,
    it is called again on a temporary copy.
    """
    content, path = _fetch(kind, key, make)
    if path is not None:
        with suppress(OSError):
            return use(path)
    with scratch() as folder:
        copy = Path(folder, _name(key))
        copy.write_bytes(content)
        return use(copy)


def sealed(name: str, content: bytes) -> bytes:
    """Put a checksum in front of an entry that will travel outside the cache. `unsealed_files` checks it."""
    return _checksum(Path(name), content) + content


def unsealed_files(folder: Path, name: str) -> list[bytes]:
    """Return the content of each file in `folder` that was sealed under `name`, and that only this user can write.

    The folder is another program's, and may lie in /tmp, so all folders above it are checked too.
    """
    found = []
    with suppress(OSError):
        for path in [file.resolve() for file in folder.iterdir()]:
            if not _is_out_of_reach(path):
                warnings.warn(f"Fusile ignores {folder}, because another user can write there.", stacklevel=1)
                continue
            content = path.read_bytes()
            if content == sealed(name, content[_CHECKSUM_BYTES:]):
                found.append(content[_CHECKSUM_BYTES:])
    return found


def scratch() -> tempfile.TemporaryDirectory[str]:
    """Return a private temporary directory with room for a build. It is in memory if the disk is full or read-only."""
    for place in (None, "/dev/shm"):
        with suppress(OSError):
            if shutil.disk_usage(place or tempfile.gettempdir()).free >= _SCRATCH_BYTES:
                return tempfile.TemporaryDirectory(prefix="fusile-", dir=place)
    raise ToolchainError("There is no room for temporary files. Free some space, or set TMPDIR to another disk.")


def entries(kind: Kind) -> list[Entry]:
    """List the entries of one kind. A folder that is not private counts as empty, since it is never used."""
    folder = directory() / kind
    found: dict[tuple[str, bool], dict[str, os.stat_result]] = {}
    with suppress(OSError):
        _check_private(folder)
        for file in list(os.scandir(folder)):
            if (own := _OWN.fullmatch(file.name)) and file.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    status = file.stat()
                    found.setdefault((own["entry"], bool(own["partial"])), {})[file.path] = status
    return [
        Entry(
            tuple(files),
            sum(_on_disk(status.st_size) for status in files.values()),
            max(status.st_mtime for status in files.values()),
            is_partial,
        )
        for (_, is_partial), files in found.items()
    ]


def check_usable() -> None:
    """Raise the OSError that keeps entries from being stored, if there is one."""
    for kind in KINDS:
        _prepare(directory() / kind)
        with tempfile.TemporaryFile(dir=directory() / kind) as file:
            file.write(bytes(_BLOCK))


def _fetch(kind: Kind, key: Sequence[str], make: Callable[[], bytes]) -> tuple[bytes, Path | None]:
    """Return the content, and its path if the cache holds it."""
    path, limit = directory() / kind / _name(key), bound()
    if (content := _load(path)) is not None:
        return content, path
    content = make()
    return content, path if _store(path, content, limit) else None


def _name(key: Sequence[str]) -> str:
    return hashlib.sha256(ascii([VERSION, *key]).encode()).hexdigest()


def _checksum(path: Path, content: bytes) -> bytes:
    """Hash the content together with the file's name, so that a sound entry under the wrong name is refused."""
    return hashlib.sha256(path.name.encode() + content).hexdigest().encode()


def _on_disk(size: int) -> int:
    return max(ceil_div(size, _BLOCK), 1) * _BLOCK


def _check_private(folder: Path) -> None:
    """Raise if another user could have written to the folder, since entries are run as code."""
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"another user can write to {folder}")


def _is_out_of_reach(path: Path) -> bool:
    """Return whether no other user can have written this file, or have put it or a folder above it in its place."""
    for step in *reversed(path.parents), path:
        status = step.lstat()
        if status.st_uid not in (0, os.geteuid()):
            return False
        # In a sticky folder such as /tmp, others can add files of their own, but cannot replace ours.
        is_sticky = step != path and status.st_mode & stat.S_ISVTX
        if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_sticky:
            return False
        if step != path and not status.st_mode & (stat.S_IXGRP | stat.S_IXOTH):  # Nobody else can enter it.
            return True
    return True


def _prepare(folder: Path) -> None:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    _check_private(folder)


def _load(path: Path) -> bytes | None:
    try:
        _check_private(path.parent)
        content = path.read_bytes()
        if path.with_suffix(".sha256").read_bytes() != _checksum(path, content):
            return None
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # most disks do not keep the time of a read
    return content


def _store(path: Path, content: bytes, limit: int) -> bool:
    size = _on_disk(len(content)) + _BLOCK
    if size > limit * _KEPT:
        return False
    try:
        _prepare(path.parent)
        # Each store trims with a chance in proportion to its size, drawn from its name. Unlike a running total,
        # that needs no lock, and cannot be lost with a process that is killed or short-lived.
        if int(path.name, 16) % limit < size * _TRIMS:
            _trim(int(limit * _KEPT) - size)
        _write(path, content)
        _write(path.with_suffix(".sha256"), _checksum(path, content))
    except OSError:
        return False
    return True


def _trim(room: int) -> None:
    """Keep the most recently used entries that fit in `room`, and remove the files that killed processes left."""
    abandoned = time.time() - _ABANDONED_SECONDS
    for entry in sorted((entry for kind in KINDS for entry in entries(kind)), key=lambda entry: -entry.used):
        is_abandoned = entry.is_partial and entry.used < abandoned
        room -= 0 if is_abandoned else entry.size
        if is_abandoned or room < 0:
            with suppress(OSError):
                entry.remove()


def _write(path: Path, content: bytes) -> None:
    """Replace `path` in one step: readers see all or nothing, and a library in use stays intact."""
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
