"""Gets the listings of one version of Fusile, from a process that imports that version or from the cache."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools.cuda_diff.compare import Listing

REPOSITORY = Path(__file__).resolve().parents[2]
# These decide what is recorded. They come from the working tree for both versions.
RECORDER = ("tools/cuda_diff/*.py", "benchmarks/cases/*.py", "benchmarks/harness/workload.py")


def listings_of(version: str, only: str) -> dict[str, Listing]:
    """Return the listing of each case whose name contains one of the comma-separated parts of `only`."""
    with _checked_out(version) as tree:
        folder = _cache_folder(tree)
        index = folder / "cases.json"

        def chosen() -> dict[str, Path]:
            names = enumerate(json.loads(index.read_text()))
            return {name: folder / f"{k}.json" for k, name in names if any(part in name for part in only.split(","))}

        if not index.exists() or not all(path.exists() for path in chosen().values()):
            print(f"Recording {version}", file=sys.stderr)
            _record(tree, folder, only)
        if not chosen():
            raise SystemExit(f"--only {only} matches none of: {', '.join(json.loads(index.read_text()))}")
        listings = {name: Listing(**json.loads(path.read_text())) for name, path in chosen().items()}
        for name, path in chosen().items():
            if listings[name].failure:
                path.unlink(missing_ok=True)  # the cause may lie outside the tree, so the next run tries again
        return listings | {"device headers": Listing(headers=[_device_code(tree)])}


@contextlib.contextmanager
def _checked_out(version: str) -> Iterator[Path]:
    if Path(version, "pyproject.toml").is_file():
        yield Path(version).resolve()
        return
    archive = subprocess.run(["git", "archive", version, "pyproject.toml", "src"], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"{version} is neither a commit nor a folder with a pyproject.toml: {archive.stderr.decode()}")
    with tempfile.TemporaryDirectory(prefix="fusile-version-") as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield Path(folder).resolve()


def _cache_folder(tree: Path) -> Path:
    """The folder is named after all that the listings depend on, so a commit and a clean checkout of it share one."""
    sources = [path for path in sorted((tree / "src" / "fusile").rglob("*.*")) if path.suffix != ".pyc"]
    digest = hashlib.sha256(importlib.metadata.version("torch").encode())
    for path in sources:
        digest.update(str(path.relative_to(tree)).encode() + path.read_bytes())
    for path in sorted(path for pattern in RECORDER for path in REPOSITORY.glob(pattern)):
        digest.update(path.read_bytes())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fusile-cuda-diff", digest.hexdigest())
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _record(tree: Path, folder: Path, only: str) -> None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FUSILE_")}
    paths = tree / "src", REPOSITORY
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tools.cuda_diff.record", str(tree), str(folder), only]
    if subprocess.run(command, cwd=REPOSITORY, env=environment).returncode:
        raise SystemExit("The corpus could not be recorded.")


def _device_code(tree: Path) -> str:
    """Join the headers that NVRTC gets. The emulator has a twin of one of them, which no GPU ever sees."""
    headers = [path for path in (tree / "src").rglob("*.cuh") if "emulator" not in path.relative_to(tree).parts]
    return "\n".join(path.read_text() for path in sorted(headers, key=lambda path: path.name))
