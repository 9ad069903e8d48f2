"""Makes a switch of a padding mask that is all ones, as tokenizers emit for rows of one length."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from fxmeta.graph import Question, TensorSpec, as_answer, node_meta, spec_of
from fxmeta.tracing.reading import Asked, Reader

aten = torch.ops.aten


class MaskSwitches:
    """Says whether inputs are all ones, and adds the reads that check it.

    An example with padding gives a graph without such a read, which serves every mask.

    Attributes:
        assumed: The names of the masks that have no values, and so are taken to have padding.
    """

    def __init__(self, reader: Reader) -> None:
        self.reader, self.hints = reader, reader.lessons.hints
        self.assumed: dict[str, None] = {}
        self._answers: dict[fx.Node, bool] = {}

    def are_ones(self, inputs: list[fx.Node]) -> bool:
        """Whether the graph may rely on that."""
        if inputs and (not self.hints.switches_masks or self.hints.is_as_released):
            return False
        return all(map(self._is_ones, inputs))

    def _is_ones(self, node: fx.Node) -> bool:
        if node not in self._answers:
            name, real = self.reader.evaluator.inputs[node]
            question = Question("", name, -1)
            known = self.hints.answers.get(question)
            if known is None and real.is_meta:
                self.assumed[name] = None
            is_ones = not real.is_meta and bool((real == 1).all()) if known is None else known
            # Once a call has had padding, a read leads the next without any back to the fast graph.
            if is_ones or known is not None:
                read = Asked(question, _checking(node), is_ones, True, [])
                self.reader.asked.insert(0, read)
            self._answers[node] = is_ones
        return self._answers[node]


def _checking(mask: fx.Node) -> fx.Node:
    graph, spec = mask.graph, spec_of(mask)
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_before(inputs[-1].next):
        equal = graph.create_node("call_function", aten.eq.Scalar, (mask, 1), name="eq")
        everywhere = graph.create_node("call_function", aten.all.default, (equal,), name="all")
        read = graph.call_function(as_answer, (inputs[0], everywhere))
    node_meta(equal)["spec"] = replace(spec, dtype=torch.bool, requires_grad=False)
    node_meta(everywhere)["spec"] = TensorSpec((), (), torch.bool, device=spec.device)
    node_meta(read).update({"spec": None, "once": True})
    return read
