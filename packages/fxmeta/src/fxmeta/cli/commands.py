"""What the command lines share: the options that name a model, and one-line errors."""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from fxmeta import _torch
from fxmeta.cli.loading import Example, load_model
from fxmeta.errors import CaptureError
from fxmeta.tracing import PRECISIONS

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer] | None] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adafactor": torch.optim.Adafactor,
    "sgd": torch.optim.SGD,
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "none": None,
}


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line."""

    def __init__(self, **options: Any) -> None:
        # Or `--batch local` would pass for `--batch-size`.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def option_type(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Make `parse` an option's `type`, keeping the messages that argparse would drop."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _size(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to 2**31, not {text!r}")
    return int(text)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Add MODEL, and the options that describe its training step."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a Hugging Face id or folder (only its config is read), or file.py:function "
        "for a function that returns (model, args) or (model, args, kwargs)",
    )
    group = parser.add_argument_group("the training step")
    add_size = functools.partial(group.add_argument, type=_size, metavar="N")
    add_size("--batch-size", help="rows in the batch (default: 8)")
    add_size("--length", help="tokens in a row (default: 1024, or the model's limit)")
    add_size("--image-size", help="an image's side (default: the config's, or 224)")
    group.add_argument(
        "--dtype", type=str.lower, choices=PRECISIONS, help="of the weights (default: the config's)"
    )
    group.add_argument(
        "--precision",
        type=str.lower,
        choices=PRECISIONS,
        help="to compute in, if not the weights' dtype",
    )
    group.add_argument(
        "--optimizer", type=str.lower, choices=OPTIMIZERS, default="adamw", help="default: adamw"
    )
    group.add_argument(
        "--accumulate", action="store_true", help="keep gradients from one batch to the next"
    )
    group.add_argument(
        "--leaf",
        action="append",
        default=[],
        metavar="PATTERN",
        help="a submodule that runs as it is, as in leaves=",
    )


def model_from_options(options: argparse.Namespace, device: str = "meta") -> Example:
    """Load the model that `add_model_options` asked for."""
    # What the user's code prints must not end up in JSON output.
    with contextlib.redirect_stdout(sys.stderr):
        return load_model(
            options.model,
            batch_size=options.batch_size,
            length=options.length,
            image_size=options.image_size,
            dtype=PRECISIONS.get(options.dtype),
            device=device,
        )


def run(parser: argparse.ArgumentParser, argv: Sequence[str] | None = None) -> int:
    """Call the function that the arguments select as `command`, and give the exit status.

    A failure is one line on stderr and status 1, or a traceback if `FXMETA_TRACEBACK` is set.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal can't encode is no reason to lose the whole report.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parser.parse_args(argv)
    # Fake tensors log a traceback for a wrong shape before they raise it.
    fake_log = logging.getLogger(_torch.FakeTensor.__module__)
    was_disabled, fake_log.disabled = fake_log.disabled, True
    try:
        status = options.command(options)
        sys.stdout.flush()
        return status or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # As after `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("FXMETA_TRACEBACK"):
            raise
        print(f"{parser.prog}: error: {_one_line(error)}", file=sys.stderr)
        return 1
    finally:
        fake_log.disabled = was_disabled


def _one_line(error: Exception) -> str:
    if isinstance(error, ValueError | CaptureError | OSError):
        return " ".join(str(error).split())
    cause = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {cause} (FXMETA_TRACEBACK=1 shows where)"
