"""Keeps the suite apart from the user's caches and the network, and on one thread."""

import os
import tempfile
from pathlib import Path

# Set before torch is imported, and in the environment, so that spawned ranks inherit them.
_cache = tempfile.TemporaryDirectory(prefix="fxmeta-tests-")
_import_path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
os.environ.update(
    FXMETA_CACHE=_cache.name,
    HF_HUB_OFFLINE="1",
    MKL_NUM_THREADS="1",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join(filter(None, _import_path)),
)

import pytest  # noqa: E402
import torch  # noqa: E402

from support.processes import freeze_heap  # noqa: E402

torch.set_num_threads(1)


def pytest_runtest_setup(item):
    torch.manual_seed(0)  # A test's numbers don't depend on which tests ran before it.
    freeze_heap()
    for marker in item.iter_markers("cuda"):
        devices = marker.kwargs.get("devices", marker.args[0] if marker.args else 1)
        if torch.cuda.device_count() < devices:
            pytest.skip(f"needs {devices} CUDA device(s)")


def pytest_unconfigure():
    _cache.cleanup()
