"""Real architectures train and generate through Fusile as they do in eager."""

import copy

import pytest
import torch
import transformers
from cases.tiny_models import MODELS
from support import DEVICE, Compilation

LIBRARY_WORK = ("mm", "addmm", "bmm", "_grouped_mm", "_scaled_dot_product", "convolution", "sort", "topk", "histc")
VARIANTS = {"fp32": (torch.float32, False), "bf16": (torch.bfloat16, False), "dynamic": (torch.float32, True)}
QUICK = {"gpt2-bf16", "llama-dynamic", "qwen3_moe-bf16", "resnet-bf16"}


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def step(model, run, inputs):
    """The loss, the gradients and the buffers."""
    model.zero_grad()
    loss = run(**inputs).loss
    loss.backward()
    return (
        {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters()} | dict(model.named_buffers())
    )


def error(got, exact):
    return ((got.double() - exact).norm() / exact.double().norm().clamp(min=1e-12)).item()


@pytest.mark.parametrize(
    ("name", "dtype", "dynamic"),
    [
        pytest.param(name, *variant, id=(case := f"{name}-{word}"), marks=() if case in QUICK else pytest.mark.slow)
        for name in MODELS
        for word, variant in VARIANTS.items()
    ],
)
def test_loss_gradients_and_buffers_agree_with_eager(name, dtype, dynamic):
    model, inputs = MODELS[name](DEVICE, dtype)
    twin, wide = copy.deepcopy(model), copy.deepcopy(model).double()
    if name == "qwen3_moe":
        wide.set_experts_implementation("batched_mm")  # the grouped product has no fp64
    compiled = Compilation(model, dynamic=dynamic)
    got, eager = step(model, compiled, inputs), step(twin, twin, inputs)
    exact = step(wide, wide, {key: x.double() if x.is_floating_point() else x for key, x in inputs.items()})
    assert got.keys() == eager.keys()
    for key, value in got.items():
        eager_error = error(eager[key], exact[key])
        if dtype == torch.bfloat16:
            assert error(value, exact[key]) <= max(2 * eager_error, 2**-8), key
        elif eager_error > 1e-5:  # eager is no reference: the gradient of a key's bias, for one, is only rounding
            assert error(value, exact[key]) <= 2 * eager_error, key
        else:
            assert error(value, eager[key]) < 1e-5, key
    if not dynamic:
        assert not [call for call in compiled.calls if not call.removeprefix("aten.").startswith(LIBRARY_WORK)]


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "cache"), [("distilbert/distilgpt2", "dynamic"), ("HuggingFaceTB/SmolLM2-135M", "static")]
)
def test_a_pretrained_model_generates_eagers_text(name, cache):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    prompt = tokenizer("The quickest way to cook an egg is", return_tensors="pt").to(DEVICE)

    def text():
        settings = {"do_sample": False, "min_new_tokens": 12, "max_new_tokens": 12, "disable_compile": True}
        return tokenizer.decode(model.generate(**prompt, cache_implementation=cache, **settings)[0])

    want, compiled = text(), Compilation(model.forward, dynamic=None)
    model.forward = compiled.fn
    assert text() == want
    assert compiled.launches > 0
