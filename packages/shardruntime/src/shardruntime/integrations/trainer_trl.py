"""What TRL's trainers need beside a plain `Trainer`'s."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from transformers import Trainer
from trl import DPOTrainer, SFTTrainer
from trl.kernels import ChunkedLogProbFunction
from trl.trainer import utils

from shardruntime.integrations.trainer_mixins import TrainerRun
from shardruntime.running import assigned
from shardsolve import Operation, register_rule


@register_rule(ChunkedLogProbFunction)
def _log_probabilities(op: Operation) -> Any:
    """Each token's come from its own hidden state and the whole head."""
    hidden, *others = op.operands  # Then the head's weight and bias, and ids for each token.
    inputs = [_rows(hidden.sizes)]
    inputs += [
        [None] * len(x.sizes) if x.spec.dtype.is_floating_point else _rows(x.sizes) for x in others
    ]
    return op.factors(inputs, [_rows(shape) for shape in op.results])


def _rows(shape: Sequence[Any]) -> list[str | None]:
    return ["n", *[None] * (len(shape) - 1)]


def _never(device: torch.device) -> bool:
    return False


@contextmanager
def head_on_all_tokens() -> Iterator[None]:
    """On GPUs TRL first picks the tokens that have labels, and then ranks couldn't split them."""
    with assigned(utils, _use_triton=_never):
        yield


class TRLSteps(Trainer):
    """For all of TRL's trainers."""

    _run: TrainerRun

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with assigned(self, maybe_activation_offload_context=nullcontext()):
            return super().training_step(*args, **kwargs)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with head_on_all_tokens(), ExitStack() as stack:
            if isinstance(self, DPOTrainer) and not self.precompute_ref_logps and self._run.entries:
                # TRL would run the reference while the policy's activations are held.
                reference = self.model if self.ref_model is None else self.ref_model
                chosen, rejected = self.compute_ref_log_probs(reference, inputs)
                inputs = {**inputs, "ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
                stack.enter_context(assigned(self, precompute_ref_logps=True))
            if isinstance(self, SFTTrainer) and self._run.is_local and not model.training:
                # Or each rank would average over its own tokens.
                count = self._get_num_items_in_batch([inputs], self.args.device)
                kwargs = kwargs | {"num_items_in_batch": count}
                stack.enter_context(assigned(self, current_gradient_accumulation_steps=1))
            return super().compute_loss(model, inputs, *args, **kwargs)


def reference_of(trainer: Trainer) -> Any:
    """The second model whose forward a step runs, if there is one."""
    is_run = isinstance(trainer, DPOTrainer) and not trainer.precompute_ref_logps
    return trainer.ref_model if is_run else None
