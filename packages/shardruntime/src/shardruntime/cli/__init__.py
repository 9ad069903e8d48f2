"""The `shardruntime` command, with the ranks that `calibrate` and `verify` start."""

from shardruntime.cli.entry import main

__all__ = ["main"]
