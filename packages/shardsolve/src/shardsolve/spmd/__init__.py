"""The vocabulary of sharding: meshes, layouts, an op's strategies, and redistributions.

`operation.py` is what a rule is given, `strategies.py` derives every way to split an op from the
rule's answer, and `routes.py` finds the cheapest collectives between two layouts.
"""

from shardsolve.spmd.cluster import CLUSTER_NAMES, COLLECTIVES, Cluster, Link, describe_cluster
from shardsolve.spmd.frames import (
    Cut,
    Frame,
    RankBatches,
    Transport,
    Wait,
    WholeCount,
    is_count,
    reduced,
)
from shardsolve.spmd.idling import idle_results, is_idle
from shardsolve.spmd.layouts import (
    Layout,
    Mesh,
    P,
    Placement,
    R,
    Split,
    V,
    Whole,
    axes_by_dim,
    canonical,
    check_mesh,
    chunks,
    format_layout,
    gradient_layout,
    precedes,
    quotient,
    split_axes,
)
from shardsolve.spmd.lowering import (
    FRAME,
    RESULT,
    LocalContext,
    communicates,
    op_call,
    substitute,
    traffic,
)
from shardsolve.spmd.operation import Factors, LocalCall, Operand, Operation, Place
from shardsolve.spmd.partition import Partition
from shardsolve.spmd.pins import Pins, parse_layout, resolve_pins
from shardsolve.spmd.registry import find_rule, register_rule, registered
from shardsolve.spmd.routes import Redistribution, conversion, local_numel
from shardsolve.spmd.strategies import (
    Choice,
    Slice,
    Strategy,
    build,
    list_strategies,
    slice_of,
    split_of,
)

__all__ = [
    "CLUSTER_NAMES",
    "COLLECTIVES",
    "FRAME",
    "RESULT",
    "Choice",
    "Cluster",
    "Cut",
    "Factors",
    "Frame",
    "Layout",
    "Link",
    "LocalCall",
    "LocalContext",
    "Mesh",
    "Operand",
    "Operation",
    "P",
    "Partition",
    "Pins",
    "Place",
    "Placement",
    "R",
    "RankBatches",
    "Redistribution",
    "Slice",
    "Split",
    "Strategy",
    "Transport",
    "V",
    "Wait",
    "Whole",
    "WholeCount",
    "axes_by_dim",
    "build",
    "canonical",
    "check_mesh",
    "chunks",
    "communicates",
    "conversion",
    "describe_cluster",
    "find_rule",
    "format_layout",
    "gradient_layout",
    "idle_results",
    "is_count",
    "is_idle",
    "list_strategies",
    "local_numel",
    "op_call",
    "parse_layout",
    "precedes",
    "quotient",
    "reduced",
    "register_rule",
    "registered",
    "resolve_pins",
    "slice_of",
    "split_axes",
    "split_of",
    "substitute",
    "traffic",
]
