"""What lies off the device: the links, and the weights, gradients and state that rest beyond them.

A link moves bytes. `blocks.py` orders the copies of bytes that stay, `tensors.py` makes tensors of
them, and `residence.py` puts those in a model. `stepping.py` allocates what `placing` predicts for
the optimizer's step.
"""

from ckptsolve.offloading.homes import home_of, memory_of, moved_out, placement_of
from ckptsolve.offloading.link import PROBE_TRIPS, OffloadHandle, OffloadLink
from ckptsolve.offloading.opening import default_host_budget, open_link
from ckptsolve.offloading.patches import wrap_steps
from ckptsolve.offloading.residence import Residence, fixed_values
from ckptsolve.offloading.stepping import showing
from ckptsolve.offloading.tensors import (
    Loan,
    OffloadedTensor,
    blank_like,
    can_offload,
    fetched,
    is_dense,
    start_writing,
)

__all__ = [
    "PROBE_TRIPS",
    "Loan",
    "OffloadHandle",
    "OffloadLink",
    "OffloadedTensor",
    "Residence",
    "blank_like",
    "can_offload",
    "default_host_budget",
    "fetched",
    "fixed_values",
    "home_of",
    "is_dense",
    "memory_of",
    "moved_out",
    "open_link",
    "placement_of",
    "showing",
    "start_writing",
    "wrap_steps",
]
