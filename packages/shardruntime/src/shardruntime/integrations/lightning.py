"""Strategies for Lightning's `Trainer` and for Fabric.

Both are Lightning's `ModelParallelStrategy`, with its distributed checkpoints, in which every rank
loads rows of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lightning import fabric, pytorch
from torch import nn
from torch.distributed.tensor import DTensor

from fxmeta import PlannedModule
from shardruntime.parallelizing import parallelize
from shardruntime.plans import Plan

__all__ = ["FabricStrategy", "TrainerStrategy"]


class TrainerStrategy(pytorch.strategies.ModelParallelStrategy):
    """For `lightning.Trainer(strategy=TrainerStrategy())`. Takes its base class's keywords."""

    def setup_environment(self) -> None:
        self._data_parallel_size, self._tensor_parallel_size = self.world_size, 1
        super().setup_environment()

    def parallelize(
        self,
        model: nn.Module,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> PlannedModule[Plan]:
        """Call this in `configure_model`, and put the result in the model's place.

        It is [`parallelize`][shardruntime.parallelize] with `batch="local"` and the trainer's
        precision and accumulation. A model that is planned already comes back as it is.
        """
        if isinstance(model, PlannedModule):
            return model
        options.setdefault("accumulate", self.lightning_module.trainer.accumulate_grad_batches > 1)
        return _planned(self.precision_plugin, model, args, kwargs, options)

    def pre_backward(self, closure_loss: Any) -> None:
        """Checked at every step, as a callback may unfreeze a weight at any time."""
        for name, weight in self.model.named_parameters() if self.world_size > 1 else ():
            if weight.requires_grad and not isinstance(weight, DTensor):
                raise ValueError(
                    f"{name} is in no planned module, so each rank would train a copy of its own. "
                    "Give its module to self.trainer.strategy.parallelize in configure_model."
                )
        super().pre_backward(closure_loss)


class FabricStrategy(fabric.strategies.ModelParallelStrategy):
    """For `Fabric(strategy=FabricStrategy(...))`. `fabric.setup(model)` then plans the model.

    Build the optimizer after that, and give it to `fabric.setup_optimizers`.

    Args:
        args: Positional arguments of one rank's largest batch.
        kwargs: Its keyword arguments.
        save_distributed_checkpoint: If not, `fabric.save` writes one file.
        **options: Those of [`parallelize`][shardruntime.parallelize], with `batch="local"`. The
            precision is Fabric's.
    """

    def __init__(
        self,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        save_distributed_checkpoint: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(
            lambda model, _: _planned(self.precision, model, args, kwargs, options),
            save_distributed_checkpoint=save_distributed_checkpoint,
        )

    def setup_environment(self) -> None:
        self._data_parallel_size, self._tensor_parallel_size = self.world_size, 1
        super().setup_environment()

    def setup_module_and_optimizers(self, module: Any, optimizers: Any, *_: Any) -> Any:
        raise ValueError(
            "Planning replaces the parameters. Call fabric.setup(model), then build the optimizer, "
            "and give that to fabric.setup_optimizers."
        )


def _planned(
    precision: Any, model: nn.Module, args: Any, kwargs: Any, options: dict[str, Any]
) -> PlannedModule[Plan]:
    if options.get("batch", "local") != "local":
        raise ValueError("Lightning gives each rank rows of its own, so batch must be 'local'.")
    args, kwargs = precision.convert_input((args, kwargs))
    with precision.forward_context():
        options = options | {"batch": "local"}
        return parallelize(precision.convert_module(model), args, kwargs, **options)
