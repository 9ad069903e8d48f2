"""Shows a training framework either this job's ranks, or one process."""

import os
import warnings
from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist


@contextmanager
def launched(alone=False):
    """The environment that `torchrun` gives. Nothing may be planned often, or leave its plan."""
    from accelerate.state import AcceleratorState, GradientState

    world = {}
    if not alone:
        world = dict(RANK=dist.get_rank(), LOCAL_RANK=dist.get_rank(), GROUP_RANK=0)
        world |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), dist.get_world_size())
        world |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=1, TORCHELASTIC_RUN_ID="test")
    with mock.patch.dict(os.environ), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(keeps being|outside the plan|exceed its budget)")
        os.environ.pop("LOCAL_RANK", None)
        os.environ.update({name: str(value) for name, value in world.items()})
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
