"""The forms in which a graph can be scheduled: as it is, or with its loss in chunks.

`fit` and `shardruntime` both go from a graph to its schedules through here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from torch import fx

from ckptsolve.staging.branching import Branch
from ckptsolve.staging.chunking import charge_at_least, chunk_loss
from ckptsolve.staging.compiling import charge_compiled_calls, compile_stages, estimate_compiled
from ckptsolve.staging.schedules import ROUNDING, Finisher, ScheduleOptions, Schedules
from ckptsolve.staging.stages import linearize
from fxmeta import Device, OpCall
from fxmeta.costing import differentiated, op_cost
from fxmeta.graph import cost_of, picked_output, tensor_specs

T = TypeVar("T")


@dataclass(frozen=True)
class Forms:
    """A graph, and how its forms are made.

    Attributes:
        graph: The graph, with described costs. Measuring it may replace them.
        annotate: Puts costs on a form, as `annotate(form, measure=...)`.
        compile: Whether runs of light ops are compiled.
        measure: Whether the forms' costs are measured.
    """

    graph: fx.GraphModule
    annotate: Callable[..., fx.GraphModule]
    compile: bool
    measure: bool

    def plain(self) -> fx.GraphModule:
        """The graph with its loss whole, ready for `linearize`."""
        return self._finished(self.graph, has_costs=True)

    def chunked(self) -> fx.GraphModule | None:
        """The same with its loss in chunks; `None` if it has no such loss."""
        form = chunk_loss(self.graph)
        return None if form is self.graph else self._finished(form, has_costs=False)

    def _finished(self, form: fx.GraphModule, has_costs: bool) -> fx.GraphModule:
        if not self.compile:
            is_done = has_costs and not self.measure
            return form if is_done else self.annotate(form, measure=self.measure)
        form = compile_stages(form if has_costs else self.annotate(form, measure=False))
        form = charge_compiled_calls(self.annotate(form, measure=self.measure))
        return form if self.measure else estimate_compiled(form)

    def branches(self, options: ScheduleOptions, finisher: Finisher[T]) -> Iterator[Branch[T]]:
        """Every schedule of both forms."""
        plain = Schedules(linearize(self.plain()), options, finisher)

        def with_chunks() -> Iterator[Branch[T]]:
            if (form := self.chunked()) is not None:
                charge_at_least(form, plain.stages.graph)
                seconds = computing_seconds(form) + plain.resting.optimizer.seconds
                yield Branch(ROUNDING * seconds, expand=partial(scheduled, form))

        def scheduled(form: fx.GraphModule) -> list[Branch[T]]:
            return [Schedules(linearize(form), options, finisher, plain.ideal).branch()]

        yield plain.branch()
        yield Branch(plain.ideal.seconds, expand=with_chunks)


def computing_seconds(graph: fx.GraphModule, nodes: Iterable[fx.Node] | None = None) -> float:
    """The time of an annotated graph's nodes, or of some of them, with nothing recomputed."""
    trained = differentiated(graph.graph.output_node().all_input_nodes)
    return sum(
        cost_of(node).seconds if node in trained else cost_of(node).forward_seconds
        for node in (graph.graph.nodes if nodes is None else nodes)
    )


def described_seconds(graph: fx.GraphModule, device: Device, heavy_only: bool) -> float:
    """The time of a captured graph's ops, or of those with FLOPs, with no costs put on it."""
    ops = (node for node in graph.graph.nodes if node.op == "call_function" and tensor_specs(node))
    costs = (op_cost(OpCall.of(node), device)[0] for node in ops if not picked_output(node))
    return sum(cost.seconds for cost in costs if cost.flops or not heavy_only)
