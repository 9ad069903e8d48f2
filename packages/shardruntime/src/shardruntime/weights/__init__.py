"""Turns a model's parameters into `DTensor`s: from rank 0, an init function or safetensors."""

from shardruntime.weights.preparation import Init, check_preparable, prepare

__all__ = ["Init", "check_preparable", "prepare"]
