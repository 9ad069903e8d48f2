"""Saves and loads a sharded model and its optimizer in the formats of one process.

To save, one tensor at a time is gathered and written to a scratch file. The state dict that the
usual saving code then gets is mapped from that file, so no device or host has to hold it. To load,
each rank takes its part of every whole tensor.
"""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ckptsolve.offloading import home_of, memory_of, moved_out
from shardruntime import _torch
from shardruntime.running import (
    Errand,
    Peers,
    assigned,
    meet,
    replicated_like,
    sharded_like,
    whole_value,
    wrap_method,
)

Folder = str | os.PathLike[str]
# A mapped tensor starts at a multiple of this, which suits every dtype.
ALIGNMENT = 64
_REDUCE = DTensor.__reduce_ex__


def allow_whole_files(model: nn.Module) -> None:
    """Make a model that has just been sharded save and load as a plain one does."""
    DTensor.__reduce_ex__ = _pickled  # type: ignore[method-assign, assignment]
    for module in model.modules():
        if any(True for _ in module.parameters(recurse=False)):
            wrap_method(module, _torch.LOAD_OWN_STATE, _load_own_state)
        if callable(getattr(type(module), "save_pretrained", None)):
            wrap_method(module, "save_pretrained", _save_pretrained)


def _pickled(tensor: DTensor, protocol: Any) -> Any:
    if tensor.device_mesh.size() > 1:
        warnings.warn(
            "This file holds only one rank's shards, and the original model can't load it. Use "
            "save_pretrained or torch.distributed.checkpoint, or take the state dict inside "
            "`with shardruntime.gathered(model):`.",
            stacklevel=1,
        )
    return _REDUCE(tensor, protocol)


def _load_own_state(
    module: nn.Module, load: Any, state: dict[str, Any], prefix: str, *rest: Any
) -> None:
    for name, weight in _torch.tensor_tables(module)[0].items():
        value: Any = state.get(prefix + name)
        if isinstance(weight, DTensor) and _is_plain(value) and value.shape == weight.shape:
            # `load_state_dict` has made this dict for the module, so the caller's stays as it is.
            state[prefix + name] = sharded_like(value, weight)
    load(state, prefix, *rest)


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, DTensor)


def load_whole_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """A pre-hook for an optimizer's `load_state_dict`, which shards whole tensors."""
    saved = (key for group in state["param_groups"] for key in group["params"])
    present = (weight for group in optimizer.param_groups for weight in group["params"])
    weights = dict(zip(saved, present, strict=False))

    def placed(name: str, value: Any, weight: Any) -> Any:
        if isinstance(value, list):
            return [placed(name, item, weight) for item in value]
        if not isinstance(weight, DTensor) or not _is_plain(value):
            return value
        if value.shape == weight.shape and name != "step":
            piece, home = sharded_like(value, weight), home_of(weight)
            return moved_out(home.link, piece) if home and home.state else piece
        return replicated_like(value.clone(), weight) if value.ndim else value.clone()

    entries = {
        key: {name: placed(name, value, weights.get(key)) for name, value in entry.items()}
        for key, entry in state["state"].items()
    }
    return state | {"state": entries}


def _save_pretrained(
    module: nn.Module, save: Any, /, save_directory: Folder, *args: Any, **kwargs: Any
) -> Any:
    state = kwargs.get("state_dict")
    state = module.state_dict() if state is None else state
    if (peers := peers_of(state.values())) is None:
        return save(save_directory, *args, **kwargs)
    writes = bool(kwargs.get("is_main_process", peers.is_leader))
    with whole_state(_without_base(module, state), peers, save_directory, writes) as whole:
        kwargs["state_dict"] = whole
        return peers.together(lambda: save(save_directory, *args, **kwargs) if writes else None)


def peers_of(tensors: Iterable[Any]) -> Peers | None:
    """The ranks that these tensors are sharded over, if any is."""
    return next((Peers(t.device_mesh) for t in tensors if isinstance(t, DTensor)), None)


def _without_base(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Peft saves adapters, and perhaps embeddings and biases. The other matrices can stay away."""
    if not any(kind.__name__ == "PeftModel" for kind in type(model).__mro__):
        return state
    peft: Any = model
    ends = (getattr(peft, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output"))
    kept = {id(p) for end in ends if end is not None for p in end.parameters()}
    frozen = {
        name
        for name, p in model.named_parameters(remove_duplicate=False)
        if p.ndim > 1 and not p.requires_grad and id(p) not in kept
        if peft.peft_config.keys().isdisjoint(name.split("."))
    }
    return {name: _absent(value) if name in frozen else value for name, value in state.items()}


def _absent(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


@contextmanager
def whole_state_dicts(
    owners: Iterable[Any], peers: Peers, folder: Folder, writes: bool, as_peft: bool = False
) -> Iterator[None]:
    """Inside, the `state_dict()` of these models and optimizers is whole. Enter it on every rank.

    Args:
        owners: The models and optimizers.
        peers: The ranks.
        folder: Where there is room for a scratch file.
        writes: Whether this rank needs the values. If not, its tensors are on `meta`.
        as_peft: Leave out what peft doesn't save.
    """
    with ExitStack() as stack:
        for owner in owners:
            state = _without_base(owner, owner.state_dict()) if as_peft else owner.state_dict()
            whole = stack.enter_context(whole_state(state, peers, folder, writes))
            stack.enter_context(assigned(owner, state_dict=partial(copy, whole)))
        with peers.failing_together():  # Nor does any rank go on before the files are there.
            yield


def with_ties_only(state: dict[str, Any]) -> Any:
    """A state dict with one plain number for each sharded tensor, for a loader that seeks ties."""
    numbers: dict[Any, Tensor] = {}
    return _mapped(state, lambda tensor: numbers.setdefault(_identity(tensor), torch.zeros(1)))


def on_the_host(state: dict[str, Any]) -> Any:
    """A state dict with whole tensors in the host's memory. Call it on every rank. Ties hold."""
    whole: dict[Any, Tensor] = {}

    def gather(tensor: DTensor) -> Tensor:
        if (key := _identity(tensor)) not in whole:
            meet(Peers(tensor.device_mesh), Errand.SAVE, len(whole))
            whole[key] = whole_value(tensor).cpu()
        return whole[key]

    return _mapped(state, gather)


@contextmanager
def whole_state(state: Any, peers: Peers, folder: Folder, writes: bool) -> Iterator[Any]:
    """Nested dicts and lists, with whole tensors in place of the sharded ones. Ties hold."""
    sharded: dict[Any, DTensor] = {}
    _mapped(state, lambda tensor: sharded.setdefault(_identity(tensor), tensor))
    meet(peers, Errand.SAVE, len(sharded))
    with ExitStack() as stack:

        def open_scratch() -> Any:
            os.makedirs(folder, exist_ok=True)
            return stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".gathered"))

        file = peers.together(lambda: open_scratch() if writes else None)
        spans, failure = {}, None
        for key, tensor in sharded.items():
            value = whole_value(tensor)
            if file and not failure:
                try:
                    spans[key] = _append(file, value)
                except OSError as error:  # The others are waiting for the next tensor.
                    failure = error
            del value
        peers.share_failure(failure)
        if failure:
            raise failure
        whole = {key: _absent(tensor) for key, tensor in sharded.items()}
        if file:
            mapped = torch.UntypedStorage.from_file(file.name, False, file.tell())
            file.close()  # The mapping outlives its name, and nothing is left if saving is killed.
            for key, (start, stop) in spans.items():
                # A storage for each, as savers take a shared one for a tie.
                empty = torch.empty(0, dtype=whole[key].dtype)
                whole[key] = empty.set_(
                    mapped[start:stop], 0, whole[key].shape, whole[key].stride()
                )
        yield _mapped(state, lambda tensor: whole[_identity(tensor)])


def _append(file: Any, tensor: Tensor) -> tuple[int, int]:
    start = file.tell()
    file.write(tensor.contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
    stop = file.tell()
    file.write(bytes(ALIGNMENT - stop % ALIGNMENT))
    file.flush()
    return start, stop


def _identity(tensor: DTensor) -> Any:
    """The same for tied weights, also on a rank whose piece is empty."""
    local = _torch.local_tensor(tensor)
    return memory_of(local), local.storage_offset(), tensor.shape, tensor.stride()


def _mapped(value: Any, change: Callable[[DTensor], Any]) -> Any:
    if isinstance(value, dict):
        changed = copy(value)  # A model's state dict has attributes.
        changed.update((key, _mapped(item, change)) for key, item in value.items())
        return changed
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change) for item in value)
    return change(value) if isinstance(value, DTensor) else value
