"""A recorded stage: an autograd graph of its own, some of whose saved tensors are left out."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from ckptsolve.running.slots import Slot
from ckptsolve.staging import NodeSequence, Redo
from fxmeta.graph import node_meta, storage_of, tensor_inputs, tensors_in

Gradients = dict[fx.Node, Tensor]


def add_gradient(gradients: Gradients, node: fx.Node, gradient: Tensor | None) -> None:
    """Never in place: autograd may have handed the same tensor to another value too."""
    if gradient is not None:
        gradients[node] = gradients[node] + gradient if node in gradients else gradient


class _Enter(torch.autograd.Function):
    """Makes a stage's inputs need gradients. Leaves would do, but the graph would hold them."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, tensors: list[Tensor], nodes: list[fx.Node], found: list[Any]
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.nodes, ctx.found = nodes, found
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.found += zip(ctx.nodes, gradients, strict=True)
        return None, None, None, None


class _Seed(torch.autograd.Function):
    """Gives an output its gradient. Passed to `backward`, that would live until the end."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, node: fx.Node, gradients: Gradients) -> Tensor:
        ctx.node, ctx.gradients = node, gradients
        return torch.empty(0, device=output.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradients.pop(ctx.node), None, None


def enter(
    sequence: NodeSequence, values: list[Any], found: list[Any], leaves: Gradients | None = None
) -> None:
    """Make the values that need gradients put them in `found`, as pairs of node and gradient.

    One that has a leaf is replaced by that, and autograd adds to its `.grad`.
    """
    wanted = sequence.trained_inputs
    if leaves:
        for i, node in wanted.items():
            values[i] = leaves.get(node, values[i])
        wanted = {i: node for i, node in wanted.items() if node not in leaves}
    if wanted:
        anchor = torch.empty(0, requires_grad=True)
        tensors, keys = [values[i] for i in wanted], list(wanted.values())
        for i, tensor in zip(wanted, _Enter.apply(anchor, tensors, keys, found), strict=True):
            values[i] = tensor


def discard(tensor: Any) -> Any:
    """The saved-tensor hook of a graph that is never differentiated."""
    return None


class Record:
    """What one stage keeps from its forward to its backward.

    Attributes:
        found: The gradients of the stage's inputs, once backward has run.
        held: The inputs of the redo sequence.
        foreign: The storages that belong to other stages or to no stage, which stay on the device.
    """

    def __init__(self, redo: Redo) -> None:
        self.redo = redo
        self.found: list[tuple[fx.Node, Tensor | None]] = []
        self.held: list[Any] = []
        self.foreign: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._roots: dict[fx.Node, Tensor] = {}
        self._saved: list[weakref.ref[Slot]] = []
        # Empty slots: by the value that they view, and by who saved them in which place.
        self._views: dict[fx.Node, list[tuple[Slot, Any]]] = {}
        self._private: dict[fx.Node, list[tuple[Slot, int]]] = {}

    def saving(self, slot_for: Callable[[Tensor], Slot]) -> saved_tensors_hooks:
        """The context in which the stage's saved tensors go into slots."""
        saved = self._saved  # Autograd holds the hook, which therefore must not hold the record.

        def pack(tensor: Tensor) -> Slot:
            saved.append(weakref.ref(slot := slot_for(tensor)))
            return slot

        self._seen = 0
        return saved_tensors_hooks(pack, lambda slot: slot.get())

    def drop(self, node: fx.Node, arguments: list[Tensor], result: Any, lasting: list[int]) -> None:
        """Empty the slots that a node has just filled, where the redo sequence can refill them.

        Which op saves what is found by looking, as views and copies differ with the sizes.
        `lasting` numbers the node's results that stay.
        """
        fresh, self._seen = self._saved[self._seen :], len(self._saved)
        refilled = self.redo.refilled.get(node, ())
        if not fresh or not (refilled or node in self.redo.nodes):
            return
        sources = [*zip(tensor_inputs(node), arguments, strict=True)]
        viewed = {storage_of(t): (source, t) for source, t in sources if source in refilled}
        results = tensors_in(result)
        staying = {storage_of(t) for t in (*arguments, *(results[i] for i in lasting))}
        for place, reference in enumerate(fresh):
            if (slot := reference()) is None or (storage := storage_of(slot.tensor)) is None:
                continue
            if storage in viewed and viewed[storage][1].dtype == slot.get().dtype:
                source, tensor = viewed[storage]
                self._views.setdefault(source, []).append((slot, _geometry(tensor)))
                slot.empty()
            elif node in self.redo.nodes and storage not in staying:
                self._private.setdefault(node, []).append((slot, place))
                slot.empty()

    def refill(self, node: fx.Node, result: Any, saved: list[Tensor]) -> None:
        """Take what a node of the redo sequence has just made and saved."""
        for slot, geometry in self._views.pop(node, ()):
            _check_same(node, _geometry(result) == geometry)
            slot.fill(result.detach().as_strided(*slot.layout))
        for slot, place in self._private.pop(node, ()):
            _check_same(node, place < len(saved) and saved[place].shape == slot.layout[0])
            slot.fill(saved[place])
        saved.clear()

    def add_root(self, node: fx.Node, output: Tensor, gradients: Gradients) -> None:
        """Have backward start at this output, if it has a gradient by then."""
        if output.requires_grad:
            self._roots[node] = _Seed.apply(output, node, gradients)

    def slots(self) -> Iterator[Slot]:
        """The slots that are in use."""
        found = (*(reference() for reference in self._saved), *self.held)
        return (slot for slot in found if isinstance(slot, Slot))

    def backward(self, gradients: Gradients) -> None:
        """Turn the gradients of the stage's outputs into those of its inputs."""
        roots = [root for node, root in self._roots.items() if node in gradients]
        if roots:
            torch.autograd.backward(roots, [root.detach() for root in roots])
        while self.found:
            add_gradient(gradients, *self.found.pop())


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _check_same(node: fx.Node, same: bool) -> None:
    if not same:
        where = node_meta(node).get("module") or "the model"
        raise RuntimeError(
            f"{node.name} in {where} gave tensors of another shape or layout when it was "
            "recomputed. It must do the same whenever it gets the same arguments."
        )
