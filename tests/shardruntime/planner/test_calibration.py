import tempfile

import pytest
from torch.distributed.device_mesh import init_device_mesh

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
