"""What must be the same on all ranks in each call, beside the batch.

Ranks compare two numbers: one for the graph, and one for the values that it takes from Python. So
settings may differ wherever that changes nothing. Only to name a difference are they all sent.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from fxmeta import TensorSpec
from fxmeta.calls import Binding, Variant
from fxmeta.graph import CallArguments, fetch, is_constant, is_parameter, write_back
from fxmeta.state import is_atom, shown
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
        self._started: Callable[[], dict[str, str]] = dict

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
        python, values = signature.surroundings, self._values(variant, inputs)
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

    def _values(self, variant: Variant[Any], inputs: Binding) -> dict[str, str]:
        """The tensors that the graph only reads, short of parameters, and what its leaves read."""
        python = variant.signature.surroundings
        slots = (*python.constants.values(), *python.shared)
        found = {holder.label(key): holder.get(key) for holder, key in slots}
        found |= {name: fetch(self.model, name) for name in self._read_buffers(variant)}
        tensors = {name: x for name, x in found.items() if type(x) is Tensor}
        queued = {name: x for name, x in tensors.items() if x.device.type in QUEUED_DEVICES}
        texts = summaries({name: x for name, x in tensors.items() if name not in queued})
        self._started = start_summaries(queued)
        texts |= {name: str(list(x.shape)) for name, x in queued.items()}
        return {name: texts.get(name) or _text(value) for name, value in found.items()}

    def confirm(self, peers: Peers) -> None:
        """Compare the tensors on GPUs, as they were at the call's start, and raise if they differ.

        Reading them then would have waited for all of the last step. Once forward is launched, the
        GPU has work to go on with.
        """
        if peers.device.type in QUEUED_DEVICES and peers.mesh.size() > 1:
            peers.agree(self._started(), ADVICE)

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
