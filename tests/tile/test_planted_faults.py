"""The emulator catches each wait, release and fence that is taken out of a generated kernel."""

import pytest
from schedulers.matmul.harness import AMPERE, HOPPER, choosing, needs_emulator, run_fused, small

from fusile.errors import SanitizerError
from fusile.tile.builder import Tiles
from fusile.tile.ring import Ring, Turns

pytestmark = needs_emulator


def run(device=HOPPER, ping_pong=False, cluster=(1, 1), k=520):
    """Each block takes several tiles, each tile takes a whole lap of the ring, and each warp stages several chunks."""

    def choose(plans):
        fitting = [p for p in plans if (p.rows, p.ping_pong, p.cluster, p.splits) == (128, ping_pong, cluster, 1)]
        return max(fitting, key=lambda plan: plan.columns)

    with choosing(choose):
        run_fused(lambda a, b, c: a @ b + c, small(520, k), small(k, 392), small(520, 392), device=device)


def instead_of(function, replacement=None):
    """Return a fault that drops each call whose name starts with `function`, or calls `replacement` in its place."""
    call = Tiles.call

    def faulty(t, name, *arguments):
        if not name.startswith(function):
            call(t, name, *arguments)
        elif replacement:
            call(t, replacement, *arguments)

    return Tiles, "call", faulty


def without_the_wait_in(method):
    """Return a fault with which a method of the ring still finds its slot, but does not wait for it."""
    original = getattr(Ring, method)

    def faulty(ring, use):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*instead_of("mbarrier_wait"))
            return original(ring, use)

    return Ring, method, faulty


# Each has the patch, the arguments of `run`, and what the emulator must say.
FAULTS = {
    "no wait for a full stage": (without_the_wait_in("wait_until_full"), {}, "race"),
    "no wait for a full stage of cp.async": (without_the_wait_in("wait_until_full"), {"device": AMPERE}, "race"),
    "no wait for an empty stage": (without_the_wait_in("wait_until_empty"), {}, "race|arrivals"),
    "a stage is released early": (instead_of("wgmma_wait<1>", "wgmma_wait<2>"), {}, "race.* no wait for the wgmma"),
    "the lanes of an epilogue do not meet": (instead_of("warp_sync"), {}, "race"),
    "no wait for the last wgmma": (instead_of("wgmma_wait<0>"), {}, "wgmma"),
    "no proxy fence in the epilogue": (instead_of("fence_async_proxy"), {}, r"missing fence_async_proxy\(\)"),
    "no proxy fence after ordinary loads": (
        instead_of("fence_async_proxy"),
        {"k": 521},
        r"missing fence_async_proxy\(\).* after a write by block \(\d, 0, 0\), thread \(\d?\d, 0, 0\)",
    ),
    "no wait for a store's slot": (instead_of("tma_wait_read"), {}, "race.* no wait for the TMA copy"),
    "no wait for the last store": (instead_of("tma_wait<0>"), {}, "may have exited"),
    "no turns": ((Turns, "wait", lambda *_: None), {"ping_pong": True}, "race|arrivals|deadlock|no wait"),
    "a block leaves its cluster early": ((Ring, "drain", lambda *_: None), {"cluster": (2, 1)}, "may have exited"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, monkeypatch):
    patch, arguments, message = FAULTS[name]
    monkeypatch.setattr(*patch)
    with pytest.raises(SanitizerError, match=message):
        run(**arguments)


@pytest.mark.parametrize("arguments", [{}, {"device": AMPERE}, {"k": 521}, {"ping_pong": True}, {"cluster": (2, 1)}])
def test_the_same_kernels_are_exact_without_a_fault(arguments):
    run(**arguments)
