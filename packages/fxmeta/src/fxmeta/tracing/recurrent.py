"""Finds a recurrent layer's results from one time step, as unrolling it would fix the length."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxmeta.graph import bind_arguments

aten = torch.ops.aten
RECURRENT = {aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input}


def first_step(op: Any, args: Any) -> Any:
    """A call's arguments, with the sequence cut to one step if the op is recurrent."""
    if op not in RECURRENT:
        return args
    return args[0].narrow(_time_dim(op, args), 0, 1), *args[1:]


def all_steps(op: Any, args: Any, result: Any) -> Any:
    """What the whole call gives, from the result for its `first_step`."""
    if op not in RECURRENT:
        return result
    dim, (step, *states) = _time_dim(op, args), result
    sequence = step.transpose(0, dim).expand(args[0].shape[dim], -1, -1)
    sequence = sequence.clone(memory_format=torch.contiguous_format).transpose(0, dim)
    # Torch 2.11's stand-in gives an LSTM's states an extra dimension.
    given = args[1] if op is aten.lstm.input else [args[1]]
    return sequence, *map(Tensor.reshape_as, states, given)


def _time_dim(op: Any, args: Any) -> int:
    return int(bind_arguments(op, args, {})["batch_first"])
