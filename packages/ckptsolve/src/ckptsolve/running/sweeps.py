"""Runs a body over one call's micro-batches, and joins their results to the caller's autograd.

If backward is expected to start from one number, each micro-batch's backward follows its forward
at once, from a gradient of 1. The sums wait for the caller's backward, which only scales them.

Any other backward runs each micro-batch's forward again, with the random numbers of the first time,
and then its backward from the gradients that the caller has given. That is always right, so it also
serves a backward that starts elsewhere than was expected.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckptsolve import _torch
from ckptsolve.batching import BatchSplit, sum_dtype
from ckptsolve.offloading import OffloadedTensor, home_of
from ckptsolve.running.execution import Execution
from ckptsolve.running.rereads import watch_values
from ckptsolve.running.slots import Slot
from fxmeta.graph import Sizes, default_generators, evaluate, signature_of

Named = dict[str, Tensor]


class MicroBatch(NamedTuple):
    """Some rows of a batch.

    Attributes:
        source: Which batch, where a device works on other devices' too.
        start: Their first row.
        rows: How many there are.
        sizes: The body's first input for them.
    """

    source: int
    start: int
    rows: int
    sizes: Sizes


def add_into(sums: Named, key: str, term: Tensor) -> None:
    """Add to a sum of its own memory."""
    if key in sums:
        sums[key].add_(term)
    else:
        sums[key] = term.to(sum_dtype(term.dtype), copy=True)


def add_weight_gradient(
    sums: Named, call: Execution, name: str, term: Tensor, like: Tensor
) -> None:
    """`add_into`, for a sum that has the strides of `like` and may rest off the device."""
    if name in sums:
        sums[name].add_(term)
    else:
        layout = torch.empty_strided(like.shape, like.stride(), device="meta")
        total = torch.empty_like(layout, dtype=sum_dtype(term.dtype), device=term.device).copy_(
            term
        )
        sums[name] = call.stream.sent(name, total) if call.stream else total


def _is_streamed(weight: Tensor) -> bool:
    return isinstance(weight, OffloadedTensor) or bool((home := home_of(weight)) and home.gradient)


@contextmanager
def summing(weights: Mapping[str, Tensor], sums: Named) -> Iterator[Named]:
    """Gives a leaf for each weight. What autograd adds to it meanwhile ends up in the sums.

    A leaf would hold on to an offloaded value or gradient, so such a weight gets none.
    """
    leaves = {n: x.detach().requires_grad_() for n, x in weights.items() if not _is_streamed(x)}

    def move(name: str, leaf: Tensor) -> None:
        assert leaf.grad is not None
        add_into(sums, name, leaf.grad)
        leaf.grad = None

    for name, leaf in leaves.items():
        if leaf.dtype != sum_dtype(leaf.dtype):
            leaf.register_post_accumulate_grad_hook(partial(move, name))
    yield leaves
    sums.update((name, leaf.grad) for name, leaf in leaves.items() if leaf.grad is not None)


class Sweep:
    """One call's passes over its micro-batches. A subclass says how they `run`.

    Args:
        split: The graph's parts.
        weights: The tensor for each of the body's weights.
        trained: The names of those that may get a gradient.

    Attributes:
        pieces: This device's part of each weight.
        batches: For each source, the body's inputs by name.
        results: For each source, the body's outputs so far. Sums are all with the first.
        input_gradients: Likewise for the gradients of its inputs.
        sums: The gradients of the weights so far.
    """

    def __init__(
        self, split: BatchSplit, weights: Mapping[str, Tensor], trained: Sequence[str]
    ) -> None:
        self.split, self.weights, self.trained = split, weights, trained
        self.pieces = weights
        self.device = signature_of(split.body.graph).device
        self.batches: list[Named] = []
        self.results: list[Named] = []
        self.input_gradients: list[Named] = []
        self.sums: Named = {}

    def run(self, inputs: Named, seeds: Named | None, is_first: bool) -> Named:
        """Run forward, and backward from these gradients of outputs. Only the first gives those."""
        raise NotImplementedError

    def gradients(self, scale: Tensor | None) -> tuple[Named, Named]:
        """Hand over the gradients of the inputs, and those of the weights."""
        inputs = self.scaled(self.input_gradients[0], scale)
        return inputs, self.scaled(self.sums, scale, self.weights)

    def source_sizes(self, source: int) -> Mapping[str, int]:
        """The symbols' values for this device's part of a source."""
        raise NotImplementedError

    def begin(self, batches: list[Named]) -> None:
        """Start a pass over these sources."""
        self.batches, self.sums = batches, {}
        self.results = [{} for _ in batches]
        self.input_gradients = [{} for _ in batches]

    def scaled(
        self, sums: Named, scale: Tensor | None, like: Mapping[str, Any] | None = None
    ) -> Named:
        """Take sums out of a table, one at a time, and give them in the dtypes of their values."""
        found, like = {}, self.split.specs if like is None else like
        for name in list(sums):
            total = sums.pop(name)
            found[name] = (total if scale is None else total.mul_(scale)).to(like[name].dtype)
        return found

    def part_of(self, name: str, whole: Tensor, part: MicroBatch) -> Tensor:
        """A micro-batch's rows of an input, or of an output's gradient."""
        if (dim := self.split.dims[name]) is None:
            return whole
        rows = whole.narrow(dim, part.start, part.rows)
        return rows.contiguous() if dim and whole.is_contiguous() else rows

    def collect(self, tables: list[Named], name: str, part: MicroBatch, value: Tensor) -> None:
        """Put a micro-batch's rows in their place, or add its term to a sum."""
        if (dim := self.split.dims[name]) is None:
            add_into(tables[0], name, value)
            return
        if name not in (table := tables[part.source]):
            table[name] = self.blank(name, part.source)
        table[name].narrow(dim, part.start, part.rows).copy_(value)

    def shape_of(self, name: str, source: int) -> tuple[int, ...]:
        """The shape of a source's value."""
        sizes = self.source_sizes(source)
        return tuple(evaluate(size, sizes) for size in self.split.specs[name].sizes)

    def blank(self, name: str, source: int) -> Tensor:
        """Memory for a source's value."""
        spec = self.split.specs[name].resized(self.shape_of(name, source))
        return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=spec.device)


def swept(
    sweep: Sweep, inputs: Sequence[Tensor], expects_loss: bool, on_miss: Callable[[], None]
) -> Sequence[Tensor]:
    """The body's outputs for the whole batch, with a backward to its inputs and weights.

    `on_miss` is called if the loss was expected, and backward starts elsewhere.
    """
    tensors = [*inputs, *(sweep.weights[name] for name in sweep.trained)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Swept.apply(sweep, expects_loss, on_miss, *tensors)  # type: ignore[no-any-return]
    with torch.no_grad():
        found = sweep.run(dict(zip(sweep.split.body.inputs, inputs, strict=True)), None, True)
    return [found[name] for name in sweep.split.body.outputs]


class _Swept(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sweep: Sweep, expects_loss: bool, on_miss: Any, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        split, specs = sweep.split, sweep.split.specs
        inputs = {name: x.detach() for name, x in zip(split.body.inputs, tensors, strict=False)}
        ctx.set_materialize_grads(False)
        ctx.sweep, ctx.on_miss, ctx.loss = sweep, on_miss, split.loss if expects_loss else None
        if [name for name in split.body.outputs if specs[name].requires_grad] != [ctx.loss]:
            ctx.again = _Repeat(sweep, inputs)
        seeds = None
        if ctx.loss:
            loss = specs[ctx.loss]
            seeds = {ctx.loss: torch.ones(loss.shape, dtype=loss.dtype, device=loss.device)}
        with _torch.without_saving_hooks():  # These graphs are differentiated at once.
            found = sweep.run(inputs, seeds, True)
        ctx.mark_non_differentiable(*(x for n, x in found.items() if not specs[n].requires_grad))
        return tuple(found[name] for name in split.body.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(gradient is None for gradient in gradients):  # The dispatcher has served this one.
            return (None,) * len(ctx.needs_input_grad)
        # The caller may keep this graph for long.
        sweep, again, ctx.sweep = ctx.sweep, vars(ctx).pop("again", None), None
        pairs = zip(sweep.split.body.outputs, gradients, strict=True)
        seeds, scale = {name: seed for name, seed in pairs if seed is not None}, None
        if list(seeds) == [ctx.loss]:
            scale = seeds[ctx.loss].reshape(())
        else:
            if ctx.loss:
                ctx.on_miss()
            with again.as_before() as inputs:
                sweep.run(inputs, seeds, False)
        to_inputs, to_weights = sweep.gradients(scale)
        found = [*map(to_inputs.get, sweep.split.body.inputs), *map(to_weights.get, sweep.trained)]
        return None, None, None, *found


class _Repeat:
    """What a second pass needs of the first."""

    def __init__(self, sweep: Sweep, inputs: Named) -> None:
        self.inputs = inputs
        self.generators = _generators(sweep) if sweep.split.draws else []
        self.states = _states(self.generators)
        self.slots = {name: Slot(x) for name, x in {**sweep.pieces, **inputs}.items()}
        names = {name: "An input" if name in inputs else name for name in self.slots}
        self.check = watch_values(names, self.slots)

    @contextmanager
    def as_before(self) -> Iterator[Named]:
        for slot in self.slots.values():
            slot.get()
        self.check()
        now = _states(self.generators)
        try:
            _set_states(self.generators, self.states)
            yield self.inputs
        finally:
            _set_states(self.generators, now)


def _generators(sweep: Sweep) -> list[torch.Generator]:
    given = (x for n in sweep.split.body.graph.graph.nodes for x in (*n.args, *n.kwargs.values()))
    return [
        *default_generators(sweep.device),
        *(x for x in given if isinstance(x, torch.Generator)),
    ]


def _states(generators: Sequence[torch.Generator]) -> list[Any]:
    """As arrays, which take none of the budget."""
    return [generator.get_state().numpy().copy() for generator in generators]


def _set_states(generators: Sequence[torch.Generator], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(torch.from_numpy(state))
