"""The examples, excerpts, links and paths of the docs. The tutorial and the pages of single features run with those."""

import re
from pathlib import Path

import pytest
import torch
from support import DEVICE, normal

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/manual.md"])
def test_the_examples_run(page):
    layer, x = torch.nn.LayerNorm(8, device=DEVICE), normal(4, 8)
    for code in blocks(page, "python"):
        exec(code, names := {"torch": torch, "model": layer, "x": x, "device": DEVICE})
        torch.testing.assert_close(names["model"](x), layer(x))


def test_the_first_example_of_nvfp4():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 32)).to(DEVICE), normal(2, 64)
    exec(blocks("docs/quantization.md", "python")[0], names := {"torch": torch, "model": model})
    with torch.no_grad():
        torch.testing.assert_close(names["step"](x), model(x))
    assert isinstance(model[0], names["nvfp4"].Linear)


def test_the_first_example_of_a_definition():
    exec(blocks("docs/nvfuser.md", "python")[0].replace("cuda", DEVICE.type), names := {"torch": torch})
    torch.manual_seed(0)
    x = torch.randn(8, 1024, device=DEVICE).bfloat16()
    torch.testing.assert_close(names["squares"], x.float().square().sum(1))


def test_the_walk_through_the_stages_quotes_the_dumps(monkeypatch, capsys):
    page = "docs/architecture.md"
    stages = re.findall(r"\*\*`(\w+)`\*\*", (ROOT / page).read_text())
    monkeypatch.setenv("FUSILE_DUMP", ",".join(stages))
    exec(blocks(page, "python")[0], {"torch": torch, "device": DEVICE})
    _, *parts = re.split(r"==== fusile: (\w+) ====\n", capsys.readouterr().out)
    printed = dict(zip(parts[::2], parts[1::2], strict=True))
    assert len(stages) == 7
    for stage, excerpt in zip(stages, blocks(page, "text"), strict=True):
        assert set(excerpt.splitlines()) <= set(printed[stage].splitlines())


def test_the_guide_quotes_the_source():
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    excerpts = blocks("CONTRIBUTING.md", "python")
    assert excerpts and [excerpt for excerpt in excerpts if excerpt not in source] == []


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = re.sub(r"```(python|text).*?```", "", page.read_text(), flags=re.DOTALL)
    for name, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists() and (not heading or heading in headings(target)), f"{name}#{heading}"
    for name in re.findall(r"\b\w+(?:/\w+)+\.(?:py|cuh|sh)\b", text):
        assert (ROOT / name).exists() or (ROOT / "src/fusile" / name).exists(), name
