"""The examples, excerpts, links and paths of the docs. The tutorial and the pages of single features run with those."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch
from support import DEVICE, normal

from fusile.options import STAGES
from fusile.runtime.runner import SegmentRunner

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
# The docs name these files and identifiers of CUDA, PyTorch and nvFuser, which the code does not.
FOREIGN = {
    "cuda.h",
    "memcheck",
    "racecheck",
    "GroupedBlas",
    "MultiDeviceExecutor",
    "ConstraintViolationError",
    "maybe_mark_dynamic",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def lines_not_printed(page, output):
    """Return the lines of a page's text blocks that are not in the output. A line of three dots marks an omission."""
    printed = {line.strip() for line in output.splitlines()} | {"..."}
    return [line for block in blocks(page, "text") for line in block.splitlines() if line.strip() not in printed]


@pytest.mark.parametrize("page", ["README.md", "docs/manual.md"])
def test_the_examples_run(page, capsys):
    layer, x = torch.nn.LayerNorm(8, device=DEVICE), normal(4, 8)
    for code in blocks(page, "python"):
        exec(code.replace('"cuda"', repr(DEVICE.type)), names := {"torch": torch, "model": layer, "x": x})
        torch.testing.assert_close(names["model"](x), layer(x))
    assert lines_not_printed(page, capsys.readouterr().out) == []


def test_the_first_example_of_nvfp4():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 32)).to(DEVICE), normal(2, 64)
    exec(blocks("docs/quantization.md", "python")[0], names := {"torch": torch, "model": model})
    with torch.no_grad():
        torch.testing.assert_close(names["step"](x), model(x))
    assert isinstance(model[0], names["nvfp4"].Linear)


def test_the_examples_of_a_definition():
    first, _, pinning = (code.replace("cuda", DEVICE.type) for code in blocks("docs/nvfuser.md", "python"))
    exec(first, names := {"torch": torch})
    torch.manual_seed(0)
    x = torch.randn(8, 1024, device=DEVICE).bfloat16()
    torch.testing.assert_close(names["squares"], x.float().square().sum(1))
    exec(pinning, names)
    torch.testing.assert_close(names["squares"], names["rows"][0].float().square().sum(1))


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/matmuls.md", "docs/attention.md"])
def test_the_walks_quote_real_dumps(page, monkeypatch, capsys):
    """The pages show what is planned for an H100, as the emulator plans. Their kernels are compiled but not run."""
    monkeypatch.setattr(SegmentRunner, "__call__", lambda *arguments: None)
    monkeypatch.setenv("FUSILE_TARGET", "emulator")
    monkeypatch.setenv("FUSILE_DUMP", ",".join(STAGES))
    names = {}
    for code in blocks(page, "python"):
        exec(code.replace("cuda", "cpu"), names)
        torch.compiler.reset()  # Dynamo would take the lambdas of two blocks for one, whose sizes have changed.
    assert lines_not_printed(page, capsys.readouterr().out) == []


def test_the_guide_quotes_the_source():
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    excerpts = blocks("CONTRIBUTING.md", "python")
    assert excerpts and [excerpt for excerpt in excerpts if excerpt not in source] == []


@cache
def code_files():
    folders = (ROOT / name for name in ("src/fusile", "tests", "benchmarks", "examples", "tools"))
    return [path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".cuh", ".h", ".sh")]


def is_in_the_tree(path):
    """A page may leave out the leading folders that its context gives. A folder's path ends with a slash."""
    return any(f"/{path.strip('/')}/" in f"/{file.relative_to(ROOT)}/" for file in code_files())


@cache
def words_of_the_code():
    others = (path for path in code_files() if path != Path(__file__))
    return {word for path in others for word in re.findall(r"\w+", f"{path.relative_to(ROOT)} {path.read_text()}")}


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = re.sub(r"```(python|text).*?```", "", page.read_text(), flags=re.DOTALL)
    for name, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists() and (not heading or heading in headings(target)), f"{name}#{heading}"
    for path in re.findall(r"[\w/]+\.(?:py|cuh|h|sh)\b|(?<=`)[\w/]+/(?=`)", text):
        assert path in FOREIGN or is_in_the_tree(path), path


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=lambda page: page.name)
def test_quoted_names_are_in_the_code(page):
    """This catches a page that still has the old name of a class or a function."""
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    names = {word for name in re.findall(r"`([A-Za-z_][\w.]*)`", text) for word in name.split(".")}
    ours = {name for name in names if not hasattr(torch, name) and not hasattr(torch.ops.aten, name)}
    of_examples = set(re.findall(r"\w+", "".join(blocks(page, "(?:python|text)"))))
    assert ours - words_of_the_code() - of_examples - FOREIGN == set()
