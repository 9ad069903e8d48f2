"""Says where turning transformers' `use_cache` off changes a result.

Without a cache, transformers takes `position_ids` that start again for packed documents, and keeps
them apart. With one, each attends to those before it.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn

from fxmeta.graph import ancestors, node_meta, signature_of


def position_inputs(model: nn.Module, graph: fx.GraphModule) -> list[int]:
    """The places of the input tensors by which the graph tells packed documents apart."""
    if not signature_of(graph).surroundings.turns_cache_off:
        return []
    if model.training and any(vars(m).get("gradient_checkpointing") for m in model.modules()):
        return []  # transformers turns the cache off itself.
    steps = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.diff.default)
    tests = [node for node in steps if "masking_utils" in node_meta(node).get("source", "")]
    sources = {source for node in tests for source in ancestors(node)}
    inputs = graph.graph.find_nodes(op="placeholder")[1:]
    return [index for index, node in enumerate(inputs) if node in sources]


def warn_if_packed(positions: Sequence[Tensor]) -> bool:
    """Warn, and say so, unless all of these count up by one."""
    if all(bool((t.diff() == 1).all()) for t in positions if t.ndim):
        return False
    warnings.warn(
        "The plan runs with use_cache=False, and so keeps apart the documents that position_ids "
        "packs into one row. The model by itself, with use_cache=True, lets them attend to each "
        "other. Set model.config.use_cache = False to get the same from both.",
        stacklevel=1,
    )
    return True
