"""Which weights, gradients and optimizer state to offload, and when they cross the link.

`occupancy.py` describes a complete plan, `freeing.py` what each move frees in it, and `choosing.py`
picks the moves. `traffic.py` times their copies, and `planning.py` joins all this to the search.
"""

from ckptsolve.placing.freeing import Freeing
from ckptsolve.placing.occupancy import Occupancy
from ckptsolve.placing.planning import (
    RESOLUTION,
    OffloadingBatchings,
    Placer,
    with_offloading,
)
from ckptsolve.placing.traffic import Traffic
from ckptsolve.placing.weights import (
    ELEMENTWISE_OPTIMIZERS,
    OFFLOADS,
    WEIGHTWISE_OPTIMIZERS,
    Offloading,
    StoredWeights,
    check_offload,
    idle_bytes,
    unsteppable,
)

__all__ = [
    "ELEMENTWISE_OPTIMIZERS",
    "OFFLOADS",
    "RESOLUTION",
    "WEIGHTWISE_OPTIMIZERS",
    "Freeing",
    "Occupancy",
    "Offloading",
    "OffloadingBatchings",
    "Placer",
    "StoredWeights",
    "Traffic",
    "check_offload",
    "idle_bytes",
    "unsteppable",
    "with_offloading",
]
