"""Every key of `node.meta` and `graph.meta`: all that passes tell each other.

Both stay plain dicts, which users' passes read and write. The packages go through `node_meta` and
`graph_meta`, so that mypy checks each key and its type. A new key is defined here first.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from torch import fx

from fxmeta.graph.cost import Cost, Message
from fxmeta.graph.signature import Signature
from fxmeta.graph.sizes import Dim, Sizes
from fxmeta.graph.specs import TensorSpec
from fxmeta.hardware import Device

# A tensor, the results of an op that has several, or the example value of anything else.
Spec = TensorSpec | tuple[Any, ...] | Sizes | int | float | None
Flag = Literal["random", "once", "redo", "attached", "opaque"]


class NodeMeta(TypedDict, total=False):
    """The keys of `node.meta`. Those down to `attached` are public; a missing flag is false.

    Attributes:
        spec: The result's `TensorSpec`, or a tuple of them. For a number, its example value.
        cost: Its `Cost`, once annotated.
        module: The path of the module that called the op.
        source: The file and line that called it.
        random: It draws random numbers, which recomputation must repeat.
        once: It has a side effect, and is never recomputed.
        redo: Its result is never kept for backward, but made again.
        attached: No stage ends between it and its first reader.
        opaque: It runs the user's code: a leaf module or a custom function.
        notes: Text for the printed graph, by topic.
        example: While tracing, the fake value from which `spec` is made.
        batch_dim: For an input, once marked, the dimension that holds its rows, or `None`. The
            outputs of a part of a graph have it too.
        is_sum: For such an output, that it is summed over micro-batches, and may be over ranks.
        lowered_from: In a per-rank graph, the name of the captured node that it is a part of.
        piece: For a tensor of such a graph, its whole symbolic shape and its layout.
        collective: In a per-rank graph, it may communicate.
        messages: The collectives of such a node, in forward and in backward, once annotated.
        whole_sizes: For a conversion, the symbolic shape of the unsharded tensor.
        weight: For a conversion of a parameter, that parameter's name.
        stored: For a parameter of a per-rank graph, its whole shape, the mesh's shape, and the
            mesh axes that split each dimension.
    """

    spec: Spec
    cost: Cost
    module: str
    source: str
    random: bool
    once: bool
    redo: bool
    attached: bool
    opaque: bool
    notes: dict[str, str]
    example: Any
    batch_dim: int | None
    is_sum: bool
    piece: tuple[tuple[Dim, ...], Any]
    lowered_from: str
    collective: bool
    messages: tuple[tuple[Message, ...], tuple[Message, ...]]
    whole_sizes: tuple[Dim, ...]
    weight: str
    stored: tuple[tuple[int, ...], tuple[int, ...], tuple[tuple[int, ...], ...]]


class GraphMeta(TypedDict, total=False):
    """The keys of `graph.meta`. `shardruntime` reads the last two through typed accessors.

    Attributes:
        signature: The calls that the graph covers.
        device: The device that its costs are for, once annotated.
        sharding: For a per-rank graph, the `shardsolve.Sharding` that it was made from.
        cluster: For a per-rank graph, the `shardsolve.Cluster` that it is costed for.
    """

    signature: Signature
    device: Device
    sharding: Any
    cluster: Any


def node_meta(node: fx.Node) -> NodeMeta:
    """`node.meta`, typed."""
    return node.meta  # type: ignore[return-value]


def graph_meta(graph: fx.GraphModule) -> GraphMeta:
    """`graph.meta`, typed."""
    return graph.meta  # type: ignore[return-value]


def spec_of(node: fx.Node) -> TensorSpec:
    """The spec of a node that is known to give one tensor."""
    return node.meta["spec"]


def cost_of(node: fx.Node) -> Cost:
    """The cost of an annotated node."""
    return node.meta["cost"]


def signature_of(graph: fx.GraphModule) -> Signature:
    """The calls that a graph covers."""
    return graph.meta["signature"]


def location_of(node: fx.Node) -> NodeMeta:
    """A node's `module` and `source`."""
    return {"module": node.meta.get("module", ""), "source": node.meta.get("source", "")}


def reset_meta(node: fx.Node, like: fx.Node) -> None:
    """Leave a new or rewritten node with only another node's location."""
    node.meta = dict(location_of(like))
