"""What a captured graph is made of: specs, symbolic sizes, ops and annotations.

Passes exchange all that they know through `node.meta` and `graph.meta`, and `meta.py` defines every
key. `signature.py` says which calls a graph covers.
"""

from fxmeta._torch import FakeTensorMode
from fxmeta.graph.collector import rare_full_collections
from fxmeta.graph.cost import Allocation, Cost
from fxmeta.graph.modules import (
    CONSTANT,
    add_note,
    attributes_of,
    copy_graph,
    graph_module,
    is_constant,
    is_parameter,
    remove_dead_nodes,
    remove_identities,
)
from fxmeta.graph.ops import (
    Autocast,
    OutOfPlace,
    WriteThrough,
    expect_shape,
    is_random,
    layers,
    op_name,
    overwrite,
    snapshot,
    write_back,
)
from fxmeta.graph.samples import preserved_random_state, sample
from fxmeta.graph.signature import (
    SCALARS,
    CallArguments,
    Number,
    Signature,
    SignatureError,
    autocast_state,
    check_model,
    leaf_names,
    normalize_call,
)
from fxmeta.graph.sizes import Dim, Size, Sizes, evaluate, symbols_in
from fxmeta.graph.specs import (
    TensorSpec,
    arguments,
    bind_arguments,
    fetch,
    operator_of,
    origin,
    picked_output,
    storage_of,
    tensor_inputs,
    tensor_specs,
    tensors_in,
)
from fxmeta.graph.trees import SYMBOLIC, Template, flatten, unflatten

__all__ = [
    "Allocation",
    "Autocast",
    "CONSTANT",
    "CallArguments",
    "Cost",
    "Dim",
    "FakeTensorMode",
    "Number",
    "OutOfPlace",
    "SCALARS",
    "SYMBOLIC",
    "Signature",
    "SignatureError",
    "Size",
    "Sizes",
    "Template",
    "TensorSpec",
    "WriteThrough",
    "add_note",
    "arguments",
    "attributes_of",
    "autocast_state",
    "bind_arguments",
    "check_model",
    "copy_graph",
    "evaluate",
    "expect_shape",
    "fetch",
    "flatten",
    "graph_module",
    "is_constant",
    "is_parameter",
    "is_random",
    "layers",
    "leaf_names",
    "normalize_call",
    "op_name",
    "operator_of",
    "origin",
    "overwrite",
    "picked_output",
    "preserved_random_state",
    "rare_full_collections",
    "remove_dead_nodes",
    "remove_identities",
    "sample",
    "snapshot",
    "storage_of",
    "symbols_in",
    "tensor_inputs",
    "tensor_specs",
    "tensors_in",
    "unflatten",
    "write_back",
]
