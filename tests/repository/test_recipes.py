"""The recipes give eager's results through generated kernels. Those for several ranks run in tests/distributed."""

import copy
from functools import partial

import pytest
import torch
import transformers
from cases.recipes import follow
from cases.tiny_models import MODELS, VOCAB
from support import DEVICE, normal

from fusile.frontends.torch.backend import make_backend
from fusile.options import Options


def both_ways(title, kinds, **given):
    """Follow a recipe with Fusile and in eager, and return the variables of each.

    Fusile must compile graphs of exactly these kinds, each with generated kernels, so a graph break fails the test.
    """
    compiled, results = [], []

    def backend(graph, inputs, mode=None):
        return make_backend(Options.parse(mode=mode), lambda *found: compiled.append(found))(graph, inputs)

    for stance in ("default", "force_eager"):
        torch.manual_seed(0)
        with torch.compiler.set_stance(stance):
            results.append(follow(title, backend, **copy.deepcopy(given)))
    assert [kind for kind, _ in compiled] == kinds and all(graph.runners for _, graph in compiled)
    return results


def llama():
    return MODELS["llama"](DEVICE, num_hidden_layers=1)[0]


def assert_trained_alike(before, ours, eagers, tolerance):
    """The updates of all parameters together differ by at most `tolerance` of their length."""
    start, got, want = (torch.cat([p.detach().flatten() for p in found]) for found in (before, ours, eagers))
    assert (got - want).norm() < tolerance * (want - start).norm()


def test_the_trainer(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    model, dataset = llama(), [{"input_ids": row, "labels": row} for row in torch.randint(3, VOCAB, (8, 12))]
    ours, eager = both_ways("The Trainer of transformers", ["forward", "backward"], model=model, dataset=dataset)
    assert_trained_alike(model.parameters(), ours["model"].parameters(), eager["model"].parameters(), 1e-3)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoints" / "checkpoint-2")
    assert saved.state_dict().keys() == model.state_dict().keys()


@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False)  # This restores it afterwards.
def test_lora_with_checkpointing():
    pytest.importorskip("peft")
    batches = list(torch.randint(3, VOCAB, (2, 3, 12), device=DEVICE))
    results = both_ways("LoRA with PEFT and checkpointing", ["forward", "backward"], model=llama(), batches=batches)
    ours, eagers = ([p for name, p in names["model"].named_parameters() if "lora_B" in name] for names in results)
    assert_trained_alike(map(torch.zeros_like, ours), ours, eagers, 1e-3)


def test_generating(monkeypatch):
    monkeypatch.setattr(transformers.CompileConfig, "_compile_all_devices", True)  # Otherwise it needs a GPU.
    model, prompt = llama().eval(), torch.randint(3, VOCAB, (1, 5), device=DEVICE)
    model.generation_config.update(use_cache=True, eos_token_id=None)
    ours, eager = both_ways("Generating text", ["inference"], model=model, prompt=prompt)
    assert ours["tokens"].shape == (1, 21) and torch.equal(ours["tokens"], eager["tokens"])


def test_timm(monkeypatch):
    timm = pytest.importorskip("timm")
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, layers=(1, 1, 1, 1), channels=(8, 8, 8, 8)))
    torch.manual_seed(0)
    before = timm.create_model("resnet18", num_classes=10).to(DEVICE)
    batches = [(normal(8, 3, 32, 32), torch.randint(10, (8,), device=DEVICE))]
    ours, eager = both_ways("An image model from timm", ["forward", "backward"], batches=batches)
    assert_trained_alike(before.parameters(), ours["model"].parameters(), eager["model"].parameters(), 0.1)  # bf16
