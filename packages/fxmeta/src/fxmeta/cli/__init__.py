"""The `fxmeta` command, and what `shardruntime`'s shares with it: models by name, and errors."""

from fxmeta.cli.commands import (
    OPTIMIZERS,
    Parser,
    add_model_options,
    model_from_options,
    option_type,
    run,
)
from fxmeta.cli.entry import main
from fxmeta.cli.loading import Example, is_script

__all__ = [
    "OPTIMIZERS",
    "Example",
    "Parser",
    "add_model_options",
    "is_script",
    "main",
    "model_from_options",
    "option_type",
    "run",
]
