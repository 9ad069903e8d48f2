import tempfile

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import fxmeta
import shardruntime
from shardruntime.planner import calibration
from support.ranks import on_ranks


@on_ranks(2)
def test_a_calibration_from_a_busy_moment_is_replaced_and_a_calm_one_is_kept():
    mesh = init_device_mesh("cpu", (2,))
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("FXMETA_CACHE", folder)

        def latency_used(real):
            patch.setattr(calibration, "_collective_seconds", lambda *_: real)
            return calibration.calibrated(mesh).inside.latency

        used = [latency_used(real) for real in (0.004, 0.0035, 0.001, 0.004, 0.0009)]
    assert used == pytest.approx([0.004, 0.004, 0.001, 0.001, 0.001])


@on_ranks(2)
def test_a_retry_with_the_least_budget_keeps_the_description_that_named_it():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("FXMETA_CACHE", folder)

        def latency_used(real, budget):
            patch.setattr(calibration, "_collective_seconds", lambda *_: real)
            model = shardruntime.parallelize(nn.Linear(64, 64), (torch.ones(8, 64),), budget=budget)
            return model.plan.cluster.inside.latency

        with pytest.raises(fxmeta.BudgetError) as refusal:
            latency_used(0.004, 100)
        least = refusal.value.minimum_bytes
        assert latency_used(0.001, least) == pytest.approx(0.004)
        assert latency_used(0.001, 2 * least) == pytest.approx(0.001)
