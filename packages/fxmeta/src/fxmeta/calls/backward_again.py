"""Serves `retain_graph` and `create_graph`, which a plan can't, by running forward again.

A plan frees its memory as backward proceeds, and its backward has no derivative. So a call's
outputs pass through one more node, which also has edges to the inputs and weights. An ordinary
first backward goes through it into the plan. Any other is served by the node itself: a second one
from another run of the plan, and one with `create_graph` from the captured graph under plain
autograd. Either run has the first one's random numbers and buffers, and leaves no trace.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxmeta import _torch
from fxmeta.calls.outside import OutsideUses
from fxmeta.graph import (
    OutOfPlace,
    Sizes,
    default_generators,
    layers,
    op_name,
    signature_of,
    snapshot,
    write_back,
)
from fxmeta.state import Visits, visiting

# A graph's tensors: its inputs by position, and its weights, buffers and constants by name.
Sources = dict[int | str, Tensor]
FlatForward = Callable[[list[Tensor], dict[str, Tensor]], Sequence[Any]]
PLAINLY = "Call model.module in place of model for this, which runs outside the plan."


@dataclass(frozen=True)
class RerunNeeds:
    """What running a graph again has to know of it.

    Attributes:
        trained: The sources that may get a gradient.
        written: Those that forward updates.
        needed: Those of them whose earlier values its outputs depend on.
        generators: All that it may draw from.
    """

    trained: frozenset[int | str]
    written: frozenset[int | str]
    needed: frozenset[int | str]
    generators: Sequence[torch.Generator]

    @classmethod
    def of(cls, captured: fx.GraphModule, weights: Iterable[str]) -> RerunNeeds:
        """For a captured graph, and the weights that its plan trains."""
        graph, signature = captured.graph, signature_of(captured)
        keys: dict[fx.Node, Any] = {n: n.target for n in graph.find_nodes(op="get_attr")}
        inputs = graph.find_nodes(op="placeholder")[1:]
        keys |= {node: index for index, node in enumerate(inputs)}
        writes = graph.find_nodes(op="call_function", target=write_back)
        written = {source for node in writes for source in node.all_input_nodes[:1]}
        read = {node.args[0] for node in _behind_outputs(graph) if node.target is snapshot}
        given = (x for node in graph.nodes for x in (*node.args, *node.kwargs.values()))
        generators = [x for x in given if isinstance(x, torch.Generator)]
        if signature.surroundings.draws or generators:
            generators += default_generators(signature.device)
        return cls(
            frozenset([*weights, *(keys[node] for node in inputs if node.users)]),
            frozenset(keys[node] for node in written if node in keys),
            frozenset(keys[node] for node in written & read if node in keys),
            generators,
        )


def _behind_outputs(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that the outputs depend on. A norm's result doesn't on its running statistics."""
    found, pending = set(), [graph.output_node()]
    while pending:
        if (node := pending.pop()) in found:
            continue
        found.add(node)
        norm, index = (*node.args, None, None)[:2]
        if index == 0 and isinstance(norm, fx.Node) and (statistics := _statistics(norm)):
            pending += [source for source in norm.all_input_nodes if source not in statistics]
        else:
            pending += node.all_input_nodes
    return found


def _statistics(node: fx.Node) -> list[Any]:
    *wrappers, op = layers(node.target)
    updating = next((each for each in wrappers if isinstance(each, OutOfPlace)), None)
    if updating is None or op_name(op) not in ("batch_norm", "native_batch_norm", "instance_norm"):
        return []
    given: dict[Any, Any] = dict(enumerate(node.args))
    return [(given | node.kwargs)[key] for key in updating.written]


class Rerun:
    """One call, as it was before forward.

    Args:
        needs: Those of its graph.
        sources: Its tensors.
        room: The bytes that the budget leaves for copies of what forward updates.
        planned: Runs the plan.
        plain: Runs the captured graph.
        uses: Is told when either does.
    """

    def __init__(
        self,
        needs: RerunNeeds,
        sources: Sources,
        room: float,
        planned: FlatForward,
        plain: FlatForward,
        uses: OutsideUses,
    ) -> None:
        self.needs, self.sources, self.uses = needs, sources, uses
        self.planned, self.plain = planned, plain
        self.trained = [k for k, x in sources.items() if x.requires_grad and k in needs.trained]
        self.versions = {key: _torch.version(x) for key, x in sources.items()}
        # As arrays, which take none of the budget.
        self.states = [generator.get_state().numpy().copy() for generator in needs.generators]
        has_room = sum(sources[key].nbytes for key in needs.needed) <= room
        self.earlier = {key: sources[key].clone() for key in needs.needed if has_room}

    def attach(
        self, outputs: Sequence[Any], computed: Sequence[int], visits: Visits | None
    ) -> Sequence[Any]:
        """The first run's outputs, with those at the `computed` places behind the node."""
        self.visits = visits
        found = (i for i in computed if isinstance(outputs[i], Tensor) and outputs[i].grad_fn)
        places = {id(outputs[i]): i for i in found}
        self.shapes = {i: outputs[i].shape for i in places.values()}
        if not places:
            return outputs
        tensors = [outputs[i] for i in self.shapes] + [self.sources[k] for k in self.trained]
        passed = dict(zip(places, _Again.apply(self, *tensors), strict=True))
        return [passed.get(id(output), output) for output in outputs]

    def gradients(self, given: Sequence[Tensor | None], is_differentiable: bool) -> Sequence[Any]:
        """Those of the trained sources, for those of the outputs."""
        what = "Backward with create_graph=True" if is_differentiable else "A second backward"
        with torch.enable_grad(), self._as_before():
            # Aliases, so that hooks see a gradient only once, when it has left this node.
            sources = self._sources(what) | {
                key: torch.ops.aten.alias(self.sources[key])
                if is_differentiable
                else self.sources[key].detach().requires_grad_()
                for key in self.trained
            }
            tensors = [x for key, x in sources.items() if isinstance(key, int)]
            weights = {key: x for key, x in sources.items() if isinstance(key, str)}
            outputs = (self.plain if is_differentiable else self.planned)(tensors, weights)
        pairs = [(i, g) for i, g in zip(self.shapes, given, strict=True) if g is not None]
        if any(outputs[i].shape != gradient.shape for i, gradient in pairs):
            raise RuntimeError(
                f"With batch='local', {what.lower()} can't start from an output that has rows, as "
                f"nothing says whether the ranks' results add up or are averaged. {PLAINLY}"
            )
        self.uses.tell(what)
        if not pairs or not self.trained:
            return [None] * len(self.trained)
        with visiting(self.visits):
            return torch.autograd.grad(
                [outputs[i] for i, _ in pairs],
                [sources[key] for key in self.trained],
                [gradient for _, gradient in pairs],
                create_graph=is_differentiable,
                allow_unused=True,
            )

    def _sources(self, what: str) -> Sources:
        if missing := sorted(map(str, self.needs.needed - self.earlier.keys())):
            raise RuntimeError(
                f"{what} needs {missing[0]} as it was before forward updated it, and the budget "
                f"had no room for a copy. {PLAINLY}"
            )
        for key, tensor in self.sources.items():
            if key not in self.needs.written and _torch.version(tensor) != self.versions[key]:
                raise RuntimeError(
                    f"{key if isinstance(key, str) else 'An input'} has been modified by an "
                    f"inplace operation since forward, and {what.lower()} needs it as it was."
                )
        updated = {k: self.earlier.get(k, self.sources[k]).clone() for k in self.needs.written}
        return self.sources | updated

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        generators = [*self.needs.generators, torch.default_generator]
        now = [generator.get_state() for generator in generators]
        try:
            for generator, state in zip(generators, self.states, strict=False):
                generator.set_state(torch.from_numpy(state))
            with visiting(self.visits):
                yield
        finally:
            for generator, present in zip(generators, now, strict=True):
                generator.set_state(present)


class _Again(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rerun: Rerun, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.rerun, ctx.is_spent = rerun, False
        return tuple(output.detach() for output in tensors[: len(rerun.shapes)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        rerun: Rerun | None = ctx.rerun
        if rerun is None:
            raise RuntimeError(
                "Backward can run only once for each forward, unless the earlier one was given "
                "retain_graph=True."
            )
        if not _torch.keeps_graph():
            ctx.rerun = None  # It holds the inputs, and the caller may keep the outputs for long.
        if ctx.is_spent or torch.is_grad_enabled():
            found = rerun.gradients(gradients, torch.is_grad_enabled())
            return None, *[None] * len(gradients), *found
        ctx.is_spent = True
        return None, *gradients, *[None] * len(rerun.trained)


def run_plainly(
    graph: fx.GraphModule, sizes: Sizes, tensors: Sequence[Tensor], weights: Mapping[str, Tensor]
) -> Any:
    """A captured graph's flat outputs, under plain autograd."""
    given: dict[fx.Node, Any] = {
        node: weights[node.target]
        for node in graph.graph.find_nodes(op="get_attr")
        if node.target in weights
    }
    sizes.is_limited = False
    interpreter = fx.Interpreter(graph)
    interpreter.extra_traceback = False
    with torch.autocast(signature_of(graph).device.type, enabled=False):  # The casts are nodes.
        return interpreter.run(sizes, *tensors, initial_env=given)
