"""Notices a tensor that is changed between forward and the recomputation that reads it again.

A `Slot` sees in-place writes by their version. One through `.data` or NumPy leaves the version as
it was, so the values are compared too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from ckptsolve import _torch
from ckptsolve.offloading import OffloadedTensor
from ckptsolve.running.slots import Slot, WeightSlot
from ckptsolve.staging import Plan
from fxmeta.graph import checksums, input_names, start_checksums


def reread_nodes(plan: Plan) -> dict[fx.Node, str]:
    """The weights, inputs and outputs that backward recomputes from, with their names."""
    forwards, graph = plan.forwards.values(), plan.stages.graph
    again = [f.sequence for f in forwards if not f.is_first]
    again += [f.redo.sequence for f in forwards if f.redo]
    names = dict.fromkeys(plan.stages.flow.outputs, "An output of the model") | input_names(graph)
    names |= {node: str(node.target) for node in graph.graph.find_nodes(op="get_attr")}
    return {node: names[node] for sequence in again for node in sequence.inputs if node in names}


def watch_values(names: Mapping[Any, str], values: Mapping[Any, Any]) -> Callable[[], None]:
    """Note these slots' values now, and give a function that raises if any has changed since."""
    slots = {node: slot for node in names if isinstance(slot := values.get(node), Slot)}
    held = {n: x.weight if isinstance(x, WeightSlot) else x.tensor for n, x in slots.items()}
    # An offloaded weight needn't be fetched for this, as every write to it is counted.
    writes = {
        n: (x.block, x.block.writes) for n, x in held.items() if isinstance(x, OffloadedTensor)
    }
    tensors = {n: x for n, x in held.items() if x is not None and n not in writes}
    versions = {node: _torch.version(tensor) for node, tensor in tensors.items()}
    started = start_checksums(tensors)

    def check() -> None:
        now = checksums({n: t for n, t in tensors.items() if _torch.version(t) == versions[n]})
        tensors.clear()
        before = started()
        changed = [node for node, checksum in now.items() if checksum != before[node]]
        changed += [node for node, (block, count) in writes.items() if block.writes != count]
        writes.clear()
        if changed:
            raise RuntimeError(
                f"{names[changed[0]]} has been modified by an inplace operation since forward, and "
                "backward recomputes from it. Change it after backward, or change a clone."
            )

    return check
