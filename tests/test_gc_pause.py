"""The pause of the garbage collector."""

import gc
import os

import pytest

from fusile.gc_pause import gc_paused


def is_enabled_in_a_child():
    if (child := os.fork()) == 0:
        os._exit(gc.isenabled())
    return bool(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def test_only_the_outermost_pause_resumes():
    with gc_paused():
        with gc_paused():
            assert not gc.isenabled()
        assert not gc.isenabled()
    assert gc.isenabled()


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("was_enabled", [True, False])
def test_a_child_that_is_forked_in_a_pause_has_the_users_setting(was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        with gc_paused():
            assert is_enabled_in_a_child() == was_enabled
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
