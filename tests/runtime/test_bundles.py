"""Under CUDA graphs, short kernels that do not depend on each other share one launch."""

import pytest
import torch
import torch.nn.functional as F
from support import Compilation, integers

from fusile.errors import VerifyError
from fusile.frontends.torch.saving.pickling import dumps, loads
from fusile.runtime import bundle
from fusile.runtime.variant import Variant
from fusile.schedulers.skinny_matmul.plan import SkinnyMatmulPlan
from fusile.segment import bundles


def unlike(a, b, c):
    return a * 2, b.amax(-1), c + 1


def arguments(start=0):
    return integers(5000 + start)[start:], integers(37, 200), integers(1)[0]


def assert_equal(compiled, fn, *args):
    torch.testing.assert_close(compiled(*args), fn(*args), rtol=0, atol=0)


def test_kernels_of_different_families_share_a_launch():
    compiled = Compilation(unlike, cuda_graphs=True)
    for _ in range(3):  # On a GPU, the third call is a replay.
        assert_equal(compiled, unlike, *arguments())
    assert (compiled.launches, compiled.saved_launches) == (3, 2)
    assert str(compiled.graphs[0].program).count("and launch") == 2


def test_without_cuda_graphs_each_kernel_is_launched_alone():
    compiled = Compilation(unlike)
    compiled(*arguments())
    assert (compiled.launches, compiled.saved_launches) == (3, 0)


def test_misaligned_tensors_get_separate_launches():
    compiled = Compilation(unlike, cuda_graphs=True)
    for start in 0, 1, 0:
        assert_equal(compiled, unlike, *arguments(start))
    assert len(compiled.graphs) == 1


def test_an_unpickled_bundle_runs():
    compiled, args = Compilation(unlike, cuda_graphs=True), arguments()
    wanted = compiled(*args)
    ((members, original),) = compiled.graphs[0].bundles.items()
    given = dict(zip(compiled.graphs[0].program.inputs, args, strict=True))
    results = dict(zip(compiled.graphs[0].program.outputs, map(torch.zeros_like, wanted), strict=True))
    copy = loads(dumps(original))
    copy(*(given[t] for s in members for t in s.inputs), *(results[t] for s in members for t in s.outputs))
    assert copy.launch
    torch.testing.assert_close(tuple(results.values()), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(("owner", "step"), [(bundle, "side_by_side"), (bundle.Launcher, "launch")])
def test_a_joint_kernel_that_fails_leaves_the_members_their_own(owner, step, monkeypatch):
    def planted(first, *others):
        if isinstance(first, Variant):
            return original(first, *others)
        raise RuntimeError("planted")

    original = getattr(owner, step)
    monkeypatch.setattr(owner, step, planted)
    with pytest.raises(Exception, match=r"joint kernel .* planted"):
        Compilation(unlike, cuda_graphs=True)(*arguments())

    torch.compiler.reset()
    monkeypatch.setenv("FUSILE_STRICT", "0")
    compiled = Compilation(unlike, cuda_graphs=True)
    with pytest.warns(UserWarning, match="launched one by one"):
        assert_equal(compiled, unlike, *arguments())
    assert (compiled.launches, compiled.saved_launches, compiled.calls) == (3, 0, set())


def reads_then_overwrites(x):
    total = x.flip(0).sum(1)
    x.mul_(2)
    return total


def test_a_write_does_not_join_a_reader_of_its_target():
    compiled, x = Compilation(reads_then_overwrites, cuda_graphs=True), integers(300, 40)
    ours, eager = x.clone(), x.clone()
    torch.testing.assert_close((compiled(ours), ours), (reads_then_overwrites(eager), eager), rtol=0, atol=0)
    assert (compiled.launches, compiled.saved_launches) == (2, 0)


def test_the_host_program_catches_a_planted_dependency(monkeypatch):
    monkeypatch.setattr(bundles, "_are_independent", lambda *_: True)
    with pytest.raises(Exception, match="one kernel of a bundle writes") as caught:
        Compilation(reads_then_overwrites, cuda_graphs=True)(integers(300, 40))
    assert VerifyError.__name__ in str(caught.value)


def test_a_kernel_with_clusters_shares_a_launch_with_one_without(monkeypatch):
    def fn(x, weight, other):
        return F.linear(x, weight), other + 1

    def with_clusters(analyses, device):
        _, plans = choose(analyses, device)
        split = SkinnyMatmulPlan("mma", (1,), (0,), n_tiles=1, m_tiles=1, warps=4, vector_width=8, cluster=2)
        return (128, 2), {m: split if isinstance(plan, SkinnyMatmulPlan) else plan for m, plan in plans.items()}

    choose = bundle._common_plans
    monkeypatch.setenv("FUSILE_MATMUL", "auto")
    monkeypatch.setattr(bundle, "BLOCK_SIZES", (128,))
    monkeypatch.setattr(bundle, "_common_plans", with_clusters)
    compiled = Compilation(fn, cuda_graphs=True)
    assert_equal(compiled, fn, *(integers(*shape, dtype=torch.bfloat16) for shape in ((3, 512), (264, 512), (300,))))
    assert compiled.saved_launches == 1
