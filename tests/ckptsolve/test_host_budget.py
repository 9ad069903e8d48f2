"""`host_budget=`, against what really goes through the link."""

import copy
import shutil
from functools import partial
from types import SimpleNamespace

import pytest

import ckptsolve
import fxmeta
from ckptsolve.offloading import default_host_budget, open_link
from support.models import BUILDERS
from support.parity import assert_same_step


@pytest.fixture
def example():
    return BUILDERS["mlp"](layers=16, rows=512)


def fitter(example, folder):
    open_link("cpu", folder).bandwidth = 1e12
    return partial(ckptsolve.fit, *example, solver="pofo", measure=False, scratch_dir=folder)


def test_less_is_offloaded_and_more_recomputed(example, tmp_path):
    fit, budget = fitter(example, tmp_path), int(0.4 * fxmeta.profile(*example).peak_bytes)
    free = fit(budget=budget).plan
    module = fit(budget=budget, host_budget=(limit := free.offloaded_bytes // 2))
    assert_same_step(module, copy.deepcopy(example.model), example)
    assert 0 < open_link("cpu", tmp_path).reserved_bytes <= limit
    assert module.plan.peak_bytes <= budget and module.plan.seconds > free.seconds
    assert fit(budget=budget, host_budget=0).plan.offloaded_bytes == 0


def test_the_least_budget_is_one_that_keeps_the_host_budget(example, tmp_path):
    fit, least = fitter(example, tmp_path), []
    for limit in (0, 300_000, 2**30):
        with pytest.raises(fxmeta.BudgetError) as refusal:
            fit(budget=1, host_budget=limit)
        least.append(refusal.value.minimum_bytes)
        assert fit(budget=least[-1], host_budget=limit).plan.offloaded_bytes <= limit
    assert least[0] >= least[1] >= least[2]


def test_room_on_the_far_side_is_found_while_planning(example, tmp_path, monkeypatch):
    fit, budget = fitter(example, tmp_path), int(0.4 * fxmeta.profile(*example).peak_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**19))
    assert default_host_budget(example.args[0].device, tmp_path, sharers=3) == 2**17
    assert fit(budget=budget).plan.offloaded_bytes <= 0.75 * 2**19
    with pytest.raises(OSError, match="too full"):
        fit(budget=budget, host_budget="1GiB")
