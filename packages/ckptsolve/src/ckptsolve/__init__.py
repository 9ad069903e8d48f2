"""Fit a training step into a memory budget by recomputing and offloading activations."""

from ckptsolve.chains import (
    Action,
    Chain,
    Recording,
    Replay,
    Schedule,
    Stage,
    Step,
    TimedStep,
    TradeoffPoint,
    Transfer,
    chen,
    minimum_budget,
    pofo,
    replay,
    rotor,
    tradeoff,
)
from ckptsolve.fitting import fit
from ckptsolve.running import assemble
from ckptsolve.staging import (
    Plan,
    PlannedStep,
    Stages,
    chunk_loss,
    compile_stages,
    linearize,
    solve,
)

__all__ = [
    "Action",
    # The solvers, on plain numbers.
    "Chain",
    "Plan",
    "PlannedStep",
    "Recording",
    "Replay",
    # Their schedules.
    "Schedule",
    "Stage",
    # The parts of results.
    "Stages",
    "Step",
    "TimedStep",
    "TradeoffPoint",
    "Transfer",
    "assemble",
    "chen",
    # The passes.
    "chunk_loss",
    "compile_stages",
    # Most users need only these.
    "fit",
    "linearize",
    "minimum_budget",
    "pofo",
    "replay",
    "rotor",
    "solve",
    "tradeoff",
]
