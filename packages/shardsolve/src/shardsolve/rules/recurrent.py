"""Recurrent layers, by batch."""

from __future__ import annotations

import torch

from shardsolve.spmd import Factors, Operation, register_rule

aten = torch.ops.aten


@register_rule(aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
def recurrent(op: Operation) -> Factors:
    sequence = ["b", None, None] if op["batch_first"] else [None, "b", None]
    states = [[None, "b", None]] * (len(op.results) - 1)
    weights = [[None] * weight.ndim for weight in op["params"]]
    return op.factors([sequence, *states, *weights], [sequence, *states])
