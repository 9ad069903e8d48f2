"""Brings one call's offloaded weights to the device, and takes their gradients away.

The plan says when. A weight that is read at any other time is fetched then, and kept until the end
of that step, so the plan decides only time and memory. Autograd saves a weight as a slot that holds
none of its memory.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ckptsolve import _torch
from ckptsolve.offloading import (
    Loan,
    OffloadedTensor,
    blank_like,
    can_offload,
    home_of,
    is_dense,
    start_writing,
)
from ckptsolve.running.slots import Slot, WeightSlot
from ckptsolve.staging import Plan, Streaming
from fxmeta.graph import checksums, node_meta, storage_of, write_back


class Timetable:
    """A plan's copies by the position of their step, worked out once for all calls.

    Attributes:
        fetches: The weights whose fetch starts before a step, each with its last step.
        deliveries: The gradients that a step completes.
        leaving: For each gradient, the last step during which it is on the device.
        changeable: The weights that a step may write to, as the user's own code runs in it.
    """

    def __init__(self, plan: Plan, streaming: Streaming | None) -> None:
        self.fetches: dict[int, list[tuple[str, int]]] = defaultdict(list)
        self.deliveries: dict[int, list[str]] = defaultdict(list)
        self.leaving: dict[str, int] = {}
        for name, first, last in streaming.values if streaming else ():
            self.fetches[first].append((name, last))
        for name, first, last in streaming.gradients if streaming else ():
            self.deliveries[first].append(name)
            self.leaving[name] = last
        flow, self.changeable = plan.stages.flow, dict[int, set[str]]()
        writers = {n for n in flow.calls if n.target is write_back or node_meta(n).get("opaque")}
        for position, step in enumerate(plan.steps) if writers else ():
            nodes = writers.intersection((*step.ran, *step.differentiated))
            owners = (owner for node in nodes for owner, _ in flow.read_by(node))
            self.changeable[position] = {str(n.target) for n in owners if n.op == "get_attr"}


class WeightStream:
    """The copies of one call.

    Args:
        timetable: When they are due.
        weights: This device's piece of each weight.
        earlier: Gives what a weight's gradient will be added to, if there is anything yet.
    """

    def __init__(
        self,
        timetable: Timetable,
        weights: Mapping[str, Tensor],
        earlier: Callable[[str], Tensor | None],
    ) -> None:
        self.timetable, self.weights, self.earlier = timetable, weights, earlier
        self.position = 0
        self._loans: list[tuple[int, Loan]] = []
        self._sources: weakref.WeakKeyDictionary[Any, OffloadedTensor] = weakref.WeakKeyDictionary()
        self._watched: dict[Loan, Tensor] = {}
        self._checksums: dict[Loan, int] = {}

    def before(self, position: int, trains: bool) -> None:
        """Let go of what is due, and start the fetches of this step."""
        self.position = position
        self._release(position)
        for name, last in self.timetable.fetches.get(position, ()):
            self._loans.append((last, Loan(self.weights[name])))
        for name in self.timetable.deliveries.get(position, ()) if trains else ():
            if (earlier := self.earlier(name)) is not None:
                loan = Loan(_torch.local_tensor(earlier))
                self._loans.append((self.timetable.leaving[name], loan))
        if names := self.timetable.changeable.get(position):
            weights = (self.weights[name] for name in names)
            loans = [Loan(weight) for weight in weights if isinstance(weight, OffloadedTensor)]
            self._watched = {loan: loan.tensor(to_write=True) for loan in loans}
            self._checksums = checksums(self._watched)

    def after(self) -> None:
        """Write back the weights that the step has changed. One through `.data` leaves no mark."""
        if self._watched:
            for loan, checksum in checksums(self._watched).items():
                if checksum != self._checksums[loan]:
                    loan.write_back()
                    loan.finish()
            self._watched, self._checksums = {}, {}

    def close(self) -> None:
        """Wait for the gradients that are leaving, and let go of everything."""
        self._watched, self._checksums = {}, {}
        self._release(None)

    def _release(self, position: int | None) -> None:
        due = [loan for last, loan in self._loans if position is None or last < position]
        self._loans = [x for x in self._loans if position is not None and x[0] >= position]
        for loan in due:
            loan.finish()

    def slot(self, tensor: Tensor) -> Slot:
        """A slot for any tensor. One for an offloaded weight, or a view of it, holds no memory."""
        if isinstance(tensor, OffloadedTensor):
            return WeightSlot(tensor, tensor, self._storage_of)
        storage = storage_of(tensor)
        if storage is None or storage not in self._sources:
            return Slot(tensor)
        return WeightSlot(tensor, self._sources[storage], self._storage_of)

    def _storage_of(self, weight: OffloadedTensor) -> torch.UntypedStorage:
        copy = weight.block.fetch(0, weight.block.nbytes)
        self._loans.append((self.position, Loan(weight, copy)))
        self._sources[storage := copy.storage()] = weight
        return storage

    def sent(self, name: str, gradient: Tensor) -> Tensor:
        """A weight's gradient on its way to its place, unless it is to be added to another."""
        home, piece = home_of(self.weights[name]), _torch.local_tensor(gradient)
        if not (home and home.gradient and can_offload(piece)) or self.earlier(name) is not None:
            return gradient
        # As autograd would lay it out. A weight with gaps gets a gradient without.
        if is_dense(weight := self.weights[name]) and piece.stride() != weight.stride():
            piece = piece.new_empty_strided(weight.shape, weight.stride()).copy_(piece)
        away = blank_like(home.link, piece)
        # Autograd copies a gradient that anything else holds, so the loan gets an alias.
        loan = start_writing(away.detach(), piece)  # type: ignore[arg-type]
        self._loans.append((self.timetable.leaving.get(name, 0), loan))
        return _torch.with_local_tensor(gradient, away)
