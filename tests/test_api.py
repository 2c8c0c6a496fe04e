"""The public surface, and what a fresh process sees of it."""

import dataclasses
import importlib.metadata
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import fusile
from fusile.frontends.nvfuser.api import public


def python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "FUSILE_TARGET"}
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_the_public_names():
    errors = [
        f"{kind}Error"
        for kind in ("Checkpoint", "Compile", "Definition", "Fusile", "Launch", "Mismatch", "Schedule", "Toolchain")
    ]
    fields = {
        "Explanation": ["graphs"],
        "Graph": ["kind", "segments", "calls"],
        "Segment": ["ops", "lines", "inputs", "outputs", "kernels", "failure", "count"],
        "Kernel": ["name", "plan", "source"],
        "LibraryCall": ["op", "reason", "lines", "count"],
    }
    assert sorted(fusile.__all__) == sorted(
        ["__version__", "explain", "from_pretrained", "install_as_nvfuser", "nvfp4", *errors, *fields, *public.__all__]
    )
    assert all(getattr(fusile, name) is getattr(public, name) for name in public.__all__)
    docs = "".join(page.read_text() for page in Path(__file__).parents[1].glob("docs/*.md"))
    assert [name for name in fusile.__all__ if f"`{name}" not in docs] == []
    assert all(issubclass(getattr(fusile, name), fusile.FusileError) for name in errors)
    assert {name: [f.name for f in dataclasses.fields(getattr(fusile, name))] for name in fields} == fields
    methods = {(name, x) for name in fields for x in dir(getattr(fusile, name)) if not x.startswith("_")}
    assert methods == {("Explanation", "details"), ("Explanation", "save_html")}


def test_the_public_names_of_nvfp4():
    page = (Path(__file__).parents[1] / "docs" / "quantization.md").read_text()
    listed = dict(re.findall(r"^\| `(\w+)\((.*?)\)` \|", page, re.MULTILINE))
    assert sorted(listed) == sorted(fusile.nvfp4.__all__)
    for name, arguments in listed.items():
        parameters = inspect.signature(getattr(fusile.nvfp4, name)).parameters.values()
        assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == arguments


def test_the_version():
    assert fusile.__version__ == importlib.metadata.version("fusile")
    assert python("-m", "fusile", "--version").stdout == f"fusile {fusile.__version__}\n"


def test_importing_loads_nothing_heavy():
    assert python("-c", "import sys, fusile; print({'torch', 'rich', 'cuda'} & set(sys.modules))").stdout == "set()\n"


def test_the_backend_needs_no_import_and_gives_one_notice_for_cpu_tensors():
    script = """
import sys, warnings, torch
assert "fusile" not in sys.modules
x = torch.randn(4, 8)
warnings.filterwarnings("always", "Fusile")
for fn in (lambda x: x.sin() + 1, lambda x: x.softmax(-1)):
    assert torch.equal(torch.compile(fn, backend="fusile")(x), fn(x))
"""
    assert python("-c", script).stderr.count("set FUSILE_TARGET=emulator") == 1
