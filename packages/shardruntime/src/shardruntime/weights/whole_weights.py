"""A context in which a sharded model is a plain one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxmeta.graph import check_model
from shardruntime import _torch
from shardruntime.running import (
    Errand,
    Peers,
    averaged,
    meet,
    own_part,
    paused_for_plans,
    sharded_like,
    stored_weights,
    whole_value,
)


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Inside, a model's parameters and their gradients are whole, plain tensors. Changes are kept.

    Enter it on every rank; inside, each may do as it likes. At the end all ranks take rank 0's
    weights, and the mean of the gradients. After an exception the model is as it was. The whole
    weights are outside the budget, so give a large model a block at a time. For a model that isn't
    sharded it does nothing.

    Example:
        ```python
        model = shardruntime.parallelize(model, kwargs=batch)
        with shardruntime.gathered(model), torch.no_grad():
            weight = model.lm_head.weight
            weight[weight.abs() < weight.abs().median()] = 0
        ```

    Args:
        model: What `parallelize` returned, one of its submodules, or a module that contains it.

    Raises:
        RuntimeError: If an optimizer steps the sharded parameters inside.
        ValueError: If a parameter's shape has changed.
    """
    check_model(model)
    named = {name: p for name, p in model.named_parameters() if isinstance(p, DTensor)}
    if not named:
        yield
        return
    peers = Peers(next(iter(named.values())).device_mesh)
    with stored_weights():
        meet(peers, Errand.GATHER_ALL_WEIGHTS, len(named))
        whole = _WholeWeights(model, named, peers)
    try:
        whole.lend()
        with (
            register_optimizer_step_pre_hook(whole.refuse_step),
            paused_for_plans(whole.paused),
        ):
            yield
        with stored_weights():
            whole.keep_weights()
            whole.keep_gradients()
    finally:
        whole.close()


class _WholeWeights:
    """A plain copy of each sharded parameter. It has the gradient, which the shard then lacks."""

    def __init__(self, model: nn.Module, named: Mapping[str, DTensor], peers: Peers) -> None:
        self.model, self.peers = model, peers
        self.names = {weight: name for name, weight in named.items()}
        self.copies = {weight: _plain_copy(weight) for weight in named.values()}
        self.gradients = {weight: weight.grad for weight in self.copies}
        self.places = [place for place in self._places() if place[2] in self.copies]
        for weight in self.copies:
            weight.grad = None

    def _places(self) -> list[tuple[dict[str, Any], str, Any]]:
        tables = (_torch.tensor_tables(module)[0] for module in self.model.modules())
        return [(table, name, p) for table in tables for name, p in table.items()]

    def lend(self) -> None:
        self._replace(self.copies)

    def take_back(self) -> None:
        """Also from where the user has moved a copy, or put another parameter in its place."""
        self._replace({copy: weight for weight, copy in self.copies.items()})
        for table, name, weight in self.places:
            if table.get(name) is not None:
                table[name] = weight

    def _replace(self, new: dict[Any, Any]) -> None:
        for table, name, old in self._places():
            table[name] = new.get(old, old)
        for module in self.model.modules():
            _torch.refresh_flat_weights(module)

    @torch.no_grad()
    def keep_weights(self) -> None:
        meet(self.peers, Errand.KEEP_CHANGED_WEIGHTS, len(self.copies))
        self.peers.together(self._follow_assignments)
        trained = self.peers.broadcast([copy.requires_grad for copy in self.copies.values()])
        for (weight, copy), requires_grad in zip(self.copies.items(), trained, strict=True):
            value = copy.detach().to(self.peers.device, weight.dtype).contiguous()
            part = own_part(self.peers.overwrite(value), weight)
            # A step that waits for its backward then fails only if its weights have changed.
            if not torch.equal(local := _torch.local_tensor(weight), part):
                local.copy_(part)
            weight.requires_grad_(requires_grad)

    def _follow_assignments(self) -> None:
        copies = set(self.copies.values())
        for table, name, weight in self.places:
            now = table.get(name)
            if now is not None and now not in copies:
                self.copies[weight] = now
            elif (
                now is not None and now is not self.copies[weight] and self.copies[weight] in copies
            ):
                raise ValueError(
                    f"{self.names[weight]} has been tied to another parameter. Change layers "
                    "before parallelize."
                )
        for weight, copy in self.copies.items():
            if copy.shape != weight.shape:
                raise ValueError(
                    f"{self.names[weight]} must keep its shape {list(weight.shape)}, and can't "
                    f"become {list(copy.shape)}. Change shapes before parallelize."
                )

    @torch.no_grad()
    def keep_gradients(self) -> None:
        present = self.peers.gather([copy.grad is not None for copy in self.copies.values()])
        for (weight, copy), *ranks in zip(self.copies.items(), *present, strict=True):
            self.gradients[weight] = None
            if any(ranks):
                own = torch.zeros_like(copy) if copy.grad is None else copy.grad
                mean = averaged(self.peers, own.to(self.peers.device, weight.dtype))
                self.gradients[weight] = sharded_like(mean, weight)

    @torch.no_grad()
    def close(self) -> None:
        self.take_back()
        for weight, copy in self.copies.items():
            if (gradient := self.gradients[weight]) is not None:
                weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)
            copy.grad = None
            if copy.requires_grad:
                copy.register_hook(_refuse_late_use)
            copy.__class__ = _Expired

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A planned call runs on the shards, and so they get the changes so far."""
        self.keep_weights()
        self.take_back()
        try:
            yield
        finally:
            self.lend()

    def refuse_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if any(p in self.copies for group in optimizer.param_groups for p in group["params"]):
            raise RuntimeError(
                "This optimizer has the sharded parameters, which the model doesn't use inside "
                "`gathered`. Step it outside."
            )


def _plain_copy(weight: DTensor) -> nn.Parameter:
    copy = nn.Parameter(whole_value(weight).clone(), weight.requires_grad)
    vars(copy).update((key, value) for key, value in vars(weight).items() if key[0] != "_")
    if isinstance(weight.grad, DTensor):
        copy.grad = whole_value(weight.grad).clone()
    return copy


def _refuse_late_use(_: Tensor | None = None) -> NoReturn:
    raise RuntimeError(
        "This parameter was a whole copy for `gathered`, which has ended, so its gradient would "
        "be lost. Run backward inside, and build optimizers outside."
    )


class _Expired(nn.Parameter):
    """A copy that an optimizer may still hold. Its values can be read."""

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        _refuse_late_use()
