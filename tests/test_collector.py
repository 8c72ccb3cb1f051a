"""Pausing the collector of reference cycles leaves it as it was."""

import gc
import weakref

import pytest

from pynlmeode.collector import collector_paused


class Cycle:
    def __init__(self):
        self.itself = self


def test_cycles_from_before_and_during_a_pause_are_still_collected():
    before = weakref.ref(Cycle())
    with collector_paused():
        during = weakref.ref(Cycle())
        assert not gc.isenabled()
    assert gc.isenabled()
    gc.collect()
    assert before() is None and during() is None


def test_it_stays_off_if_the_program_had_turned_it_off(request):
    request.addfinalizer(gc.enable)
    gc.disable()
    with collector_paused():
        pass
    assert not gc.isenabled()


def test_what_a_program_has_frozen_stays_so(request):
    request.addfinalizer(gc.unfreeze)
    gc.freeze()
    frozen = gc.get_freeze_count()
    with collector_paused():
        pass
    assert gc.get_freeze_count() == pytest.approx(frozen, rel=0.01)
