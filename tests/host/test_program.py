"""The verifier of host programs, and the passes that build them."""

import pytest
import torch
from support import Compilation, Sketch, normal

from fusile.errors import VerifyError
from fusile.host.passes import deallocate
from fusile.host.program import Allocate, Conform, Deallocate, LaunchKernel, Program, View
from fusile.ir.expr import ZERO, symbol
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call
from fusile.ir.segments import Segment

SKETCH = Sketch()
A, B, C, UNUSED = (SKETCH.input(4) for _ in range(4))


def launch(source, result):
    return LaunchKernel(Segment(Fusion((), (), ()), (source,), (result,), (), ()))


USES = {
    "launch": launch(A, B),
    "view": View(C, A, ZERO),
    "conform": Conform(A, True),
    "call": Call(outputs=(), target=print, args=(), kwargs={"nested": [(A,)]}, result=None, reason=""),
    "deallocate": Deallocate(A),
}


@pytest.mark.parametrize("use", USES)
def test_the_verifier_catches_a_use_after_free(use):
    Program((A, B), (), (USES[use],), ()).verify()
    with pytest.raises(VerifyError, match=rf"uses \[{A}\], which are undefined or deallocated"):
        Program((A, B), (), (Deallocate(A), USES[use]), ()).verify()


def test_the_verifier_catches_a_freed_output_and_an_unbound_size():
    with pytest.raises(VerifyError, match="outputs"):
        Program((A,), (), (Deallocate(A),), (A,)).verify()
    with pytest.raises(VerifyError, match="s0"):
        Program((), (), (Allocate(SKETCH.tensor((symbol("s0"),), torch.float32)),), ()).verify()


def test_each_tensor_is_freed_right_after_its_last_use():
    first, second = launch(A, B), launch(B, C)
    program = deallocate(Program((A, UNUSED), (), (Allocate(B), first, Allocate(C), second), (C,)))
    assert program.nodes == (Deallocate(UNUSED), Allocate(B), first, Deallocate(A), Allocate(C), second, Deallocate(B))


@torch.library.custom_op("fusile_tests::column_major", mutates_args=())
def column_major(x: torch.Tensor) -> torch.Tensor:
    return x.T.contiguous().T


column_major.register_fake(torch.empty_like)


def test_a_kernel_is_right_after_a_call_that_returns_other_strides_than_it_traced():
    compiled, x = Compilation(lambda x: column_major(x) + 1), normal(5, 8)
    assert torch.equal(compiled(x), x + 1)
    assert compiled.launches == 1


def test_the_first_call_waits_only_for_the_checks_that_it_needs():
    def step(x, w, scale, total):
        total.add_(x @ w * scale)

    arguments = [normal(4, 4) for _ in range(4)]
    compiled = Compilation(step)
    compiled(*arguments)
    kinds = [type(node).__name__ for node in compiled.graphs[0].program.nodes if not isinstance(node, Deallocate)]
    assert kinds[0] == "Matmul" and kinds[-4:] == ["Separate", "Conform", "Conform", "LaunchKernel"]
