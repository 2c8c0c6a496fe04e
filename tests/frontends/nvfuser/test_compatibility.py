"""nvFuser's type rules, descriptors and scripts, and standing in for it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cases.definition_cases import CASES
from frontends.nvfuser.differential import DIFFERENCES, ops_of
from support import DEVICE, normal

import fusile
from fusile import DataType, FusionDefinition, ParallelType

PAGE = Path(__file__).parents[3] / "docs" / "nvfuser.md"
TYPES = "Bool Int32 Int Half BFloat16 Float Double ComplexFloat"
SHORT = dict(zip(f"{TYPES} ComplexDouble".split(), ["b", "i4", "i8", "h", "bf", "f", "d", "cf", "cd"], strict=True))


# As nvFuser 0.2.36 types them, for a tensor of each of TYPES; "-" is refused.
@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda o, x: o.abs(x), "b i4 i8 h bf f d f"),
        (lambda o, x: o.exp(x), "f f f f f f d cf"),
        (lambda o, x: o.neg(x), "b i4 i8 f f f d cf"),
        (lambda o, x: o.silu(x), "b i4 i8 h bf f d cf"),
        (lambda o, x: o.bitwise_not(x), "b i4 i8 - - - - -"),
        (lambda o, x: o.add(x, x), "b i4 i8 f f f d cf"),
        (lambda o, x: o.add(x, True), "i8 i4 i8 f f f d cf"),
        (lambda o, x: o.mul(x, 2.5), "d d d f f f d cf"),
        (lambda o, x: o.truediv(x, 2), "f f f f f f d cf"),
        (lambda o, x: o.where(o.eq(x, x), x, 2.5), "d d d h bf f d cf"),
        (lambda o, x: o.lerp(x, x, 0.5), "d d d f f f d cf"),
        (lambda o, x: o.lerp(x, 0.5, 2.5), "d d d d d d d cf"),
        (lambda o, x: o.addcmul(x, x, x, 0.5), "b i4 i8 f f f d cf"),
        (lambda o, x: o.sum(x, [0]), "i8 i8 i8 h bf f d cf"),
        (lambda o, x: o.max(x, [0]), "b i4 i8 h bf f d -"),
        (lambda o, x: o.var(x, [0]), "d d d f f f d cf"),
        (lambda o, x: o.cumsum(x, 0), "b i4 i8 h bf f d cf"),
    ],
)
def test_type_rules(write, expected):
    def typed(name):
        with FusionDefinition() as fd:
            try:
                return SHORT[write(fd.ops, fd.define_tensor([-1], dtype=DataType[name])).dtype().name]
            except fusile.DefinitionError:
                return "-"

    assert " ".join(map(typed, TYPES.split())) == expected


@pytest.mark.parametrize(
    ("sizes", "strides", "contiguity", "order"),
    [
        ((1, 2, 3), (6, 3, 1), [None, True, True], [2, 1, 0]),
        ((2, 3, 4), (12, 1, 3), [True, True, True], [2, 0, 1]),
        ((4, 5, 3), (3, 0, 1), [True, None, True], [2, 1, 0]),
        ((4, 5), (10, 2), [True, False], [1, 0]),
        ((2, 3), (1, 1), [False, True], [1, 0]),
        ((3, 1, 4), (1, 12, 3), [None, True, True], [0, 2, 1]),
    ],
)
def test_descriptors(sizes, strides, contiguity, order):
    assert fusile.compute_tensor_descriptor(sizes, strides) == (contiguity, order)


def test_every_op_is_tested_and_every_difference_listed():
    ops = set(dir(FusionDefinition().ops))
    untested = ops - {op for name in CASES for op in ops_of(name)} - {"shape"}  # which is recorded as sizes
    assert len(ops) == 134
    assert untested <= set(re.findall(r"ops\.(\w+)", Path(__file__).with_name("test_quantization.py").read_text()))
    assert [text for text in DIFFERENCES.values() if text not in " ".join(PAGE.read_text().split())] == []


@pytest.mark.parametrize("name", ["scalar arithmetic", "pad by inputs", "iota", "aliased", "stride_order", "welford"])
def test_the_repr_runs(name):
    case, names = CASES[name], {"FusionDefinition": FusionDefinition, "DataType": DataType}
    first, second = (case.arguments(case.dtypes[0], "transposed", DEVICE) for _ in range(2))
    original = case.definition(fusile, first)
    exec(repr(original), names)
    with FusionDefinition() as again:
        names["nvfuser_fusion"](again)
    assert repr(again) == repr(original)
    torch.testing.assert_close(again.execute(second), original.execute(first), rtol=0, atol=0, check_stride=True)


def test_reproducers_run():
    x = normal(4, 16)[:, ::2]
    with FusionDefinition() as fd:
        y = fd.ops.clamp(fd.ops.mul(fd.from_pytorch(x), fd.define_scalar()), -float("inf"), 1e300)
        fd.add_output(y)
        y.split(1, 4).axis(2).parallelize(ParallelType.block_x)
        fd.sched.transform_like(y)
        fd.sched.inline_most()
    by_hand = fd.repro_script_for([x, float("nan")])
    with pytest.raises(fusile.DefinitionError, match="save_repro_inputs"):
        fd.last_repro_script()
    fd.execute([x, float("nan")], save_repro_inputs=True, _enable_options=["id_model"], _disable_options=None)
    for script, method in (by_hand, "fd.manual_execute("), (fd.last_repro_script(), "fd.execute("):
        exec(script, names := {})
        assert method in script and names["inputs"][0].stride() == x.stride() and names["outputs"][0].isnan().all()


def test_standing_in():
    script = """
import importlib.util, sys, types
import fusile
assert "nvfuser_direct" not in sys.modules
sys.modules["nvfuser_direct"] = types.ModuleType("nvfuser_direct")
try:
    fusile.install_as_nvfuser()
except fusile.FusileError:
    del sys.modules["nvfuser_direct"]
fusile.install_as_nvfuser()
fusile.install_as_nvfuser()
import torch, nvfuser_direct
from nvfuser_direct import DataType, FusionDefinition, execute_with_dtensors, multidevice, ops
from nvfuser_direct.pytorch_utils import torch_dtype_to_nvfuser_dtype
assert FusionDefinition is fusile.FusionDefinition and importlib.util.find_spec("nvfuser_direct")
assert nvfuser_direct.version() == "0.2.36" and "0.2.4" < nvfuser_direct.version() < "0.10.0"
from nvfuser_direct.nvfuser_direct_version import Version
assert Version("0.0.0") < nvfuser_direct.version() < Version("1.0.0") and nvfuser_direct.schedule.can_schedule
with FusionDefinition() as fd:
    fd._selected_device = None
    assert ops.exp(fd.define_tensor([2], dtype=torch_dtype_to_nvfuser_dtype(torch.half))).dtype() is DataType.Float
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
