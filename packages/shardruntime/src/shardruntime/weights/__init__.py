"""Turns a model's parameters into `DTensor`s: from rank 0, an init function or safetensors.

`whole_weights.py` makes them whole again for a while, and `saving.py` in files.
"""

from shardruntime.weights.preparation import Init, check_preparable, prepare, prepare_shards
from shardruntime.weights.saving import (
    load_whole_state,
    on_the_host,
    peers_of,
    whole_state_dicts,
    with_ties_only,
)
from shardruntime.weights.whole_weights import gathered

__all__ = [
    "Init",
    "check_preparable",
    "gathered",
    "load_whole_state",
    "on_the_host",
    "peers_of",
    "prepare",
    "prepare_shards",
    "whole_state_dicts",
    "with_ties_only",
]
