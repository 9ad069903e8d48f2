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
    # Most users need only these.
    "fit",
    "Plan",
    # The passes.
    "chunk_loss",
    "compile_stages",
    "linearize",
    "solve",
    "assemble",
    # The solvers, on plain numbers.
    "Chain",
    "Stage",
    "Recording",
    "rotor",
    "pofo",
    "chen",
    "tradeoff",
    "minimum_budget",
    # Their schedules.
    "Schedule",
    "Step",
    "Action",
    "replay",
    "Replay",
    # The parts of results.
    "Stages",
    "PlannedStep",
    "TimedStep",
    "Transfer",
    "TradeoffPoint",
]
