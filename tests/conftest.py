import gc
import os

import pytest
import torch
from support import spare_overheads

from fusile.runtime import variant

# An internal error fails the test, and is never answered by a fallback.
os.environ["FUSILE_STRICT"] = "1"
if not torch.cuda.is_available():
    os.environ["FUSILE_TARGET"] = "emulator"
# Tests plant faults that no cache key knows of, so only the graph cache's own tests switch it on.
os.environ["FUSILE_CACHE_GRAPHS"] = "0"
spare_overheads()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are slow without a GPU")
    parser.addoption("--download", action="store_true", help="also run the tests that download a model")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not (item.config.getoption("slow") or torch.cuda.is_available()):
        pytest.skip("slow without a GPU; --slow runs it")
    if item.get_closest_marker("download") and not item.config.getoption("download"):
        pytest.skip("downloads a model; --download runs it")


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Hide the modules that are imported so far from the garbage collector, which takes 0.4 s to walk them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
    variant._lowered.cache_clear()
