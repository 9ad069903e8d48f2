"""What must be the same on all ranks in each call, beside the batch.

Ranks compare two numbers: one for the graph, and one for the values that it takes from Python. So
settings may differ wherever that changes nothing. Only to name a difference are they all sent.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn

from fxmeta import TensorSpec
from fxmeta.calls import Binding, Variant
from fxmeta.graph import CallArguments, fetch, is_constant, is_parameter, write_back
from fxmeta.state import is_atom, shown
from shardruntime import _torch
from shardruntime.running.peers import QUEUED_DEVICES, Peers, number_for, start_summaries, summaries

ADVICE = (
    "All ranks need the same model, in the same mode and with the same settings, and unless "
    "batch='local' the same batch. If its code loops over a set, give them the same PYTHONHASHSEED."
)


class Agreement:
    """Sums up a rank's side of a call.

    Attributes:
        has_buffers: Whether the ranks have been given rank 0's buffers.
    """

    has_buffers = False

    def __init__(self, model: nn.Module, is_local: bool) -> None:
        self.model, self.is_local = model, is_local
        self._buffers: WeakKeyDictionary[Variant[Any], list[str]] = WeakKeyDictionary()
        self._started: tuple[dict[str, Any], Callable[[], dict[str, str]]] = {}, dict

    def numbers(self, variant: Variant[Any], inputs: Binding) -> tuple[int, int]:
        """One for the graph, and one for the values."""
        graph = variant.signature.surroundings.digest, variant.modes
        sizes = inputs.reading.numbers if self.is_local else inputs.numbers
        return number_for(graph), number_for((sizes, self._values(variant, inputs)))

    def name_difference(
        self, peers: Peers, variant: Variant[Any], inputs: Binding, call: CallArguments
    ) -> None:
        """Raise on every rank, for numbers that are known to differ."""
        signature, model = variant.signature, self.model
        python, values = signature.surroundings, self._values(variant, inputs, is_urgent=True)
        leaves = dict(zip(signature.names, signature.leaves(*call), strict=True))
        specs = (spec for spec in signature.inputs if isinstance(spec, TensorSpec))
        shapes = [t.shape for t in (specs if self.is_local else inputs.tensors)]
        weights = [(n, p.shape, p.dtype) for n, p in model.named_parameters()]
        facts = variant.modes | {
            "the model's weights (names, shapes, dtypes)": number_for(weights),
            "the shapes of the batch": list(map(list, shapes)),
        }
        facts |= {f"{n}.requires_grad": p.requires_grad for n, p in model.named_parameters()}
        facts |= {f"the shape of {n}": list(b.shape) for n, b in model.named_buffers()}
        facts |= {name: shown(x) for name, x in leaves.items() if not isinstance(x, Tensor)}
        # After the first difference ranks read other settings, so only common ones are compared.
        settings = python.guards.settings() | values
        common = set(settings).intersection(*peers.gather(list(settings)))
        facts |= {name: value for name, value in settings.items() if name in common}
        facts |= variant.structure.hooks()
        facts |= {"the ops that the model runs": python.digest} | values
        peers.name_difference(facts | {"the sizes and counts": dict(inputs.numbers)}, ADVICE)

    def _values(
        self, variant: Variant[Any], inputs: Binding, is_urgent: bool = False
    ) -> dict[str, str]:
        """The tensors that the graph only reads, short of parameters, and what its leaves read."""
        python = variant.signature.surroundings
        slots = (*python.constants.values(), *python.shared)
        found = {holder.label(key): holder.get(key) for holder, key in slots}
        found |= {name: fetch(self.model, name) for name in self._read_buffers(variant)}
        tensors = {name: x for name, x in found.items() if type(x) is Tensor}
        queued = {name: x for name, x in tensors.items() if x.device.type in QUEUED_DEVICES}
        texts = summaries({name: x for name, x in tensors.items() if name not in queued})
        texts |= self._queued_summaries(queued, is_urgent)
        return {name: texts.get(name) or _text(value) for name, value in found.items()}

    def _queued_summaries(self, tensors: dict[str, Tensor], is_urgent: bool) -> dict[str, str]:
        """Reading a GPU's tensors would wait for all of the last step.

        So for tensors that nothing seems to have changed, what the last call started stands in.
        A write that leaves no trace, as through `.data`, then shows one call later.
        """
        (marks, last), now = self._started, start_summaries(tensors)
        self._started = {name: (ref(x), _torch.version(x)) for name, x in tensors.items()}, now
        is_same = marks.keys() == tensors.keys() and all(
            marks[name][0]() is x and marks[name][1] == _torch.version(x)
            for name, x in tensors.items()
        )
        return last() if is_same and not is_urgent else now()

    def _read_buffers(self, variant: Variant[Any]) -> list[str]:
        graph = variant.graph
        if not self.has_buffers:
            return []
        if variant not in self._buffers:
            self._buffers[variant] = [
                node.target
                for node in graph.graph.find_nodes(op="get_attr")
                if not is_parameter(graph, node) and not is_constant(node.target)
                if not any(user.target is write_back for user in node.users)
            ]
        return self._buffers[variant]


def _text(value: Any) -> str:
    is_long = is_atom(value) and not isinstance(value, frozenset) and "..." in shown(value)
    return f"a value with checksum {number_for(value):x}" if is_long else shown(value)
