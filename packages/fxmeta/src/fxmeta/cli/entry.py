"""The `fxmeta` command."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence

import fxmeta
from fxmeta.cli.commands import (
    OPTIMIZERS,
    Parser,
    add_model_options,
    model_from_options,
    option_type,
    run,
)
from fxmeta.hardware import DEVICE_NAMES, describe_device


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and give its exit status."""
    parser = Parser(prog="fxmeta", description="Predict a training step's time and memory.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "show FLOPs, time and memory by module"
    profile = commands.add_parser("profile", help=summary, description=summary)
    profile.set_defaults(command=_profile)
    add_model_options(profile)
    profile.add_argument(
        "--device",
        type=option_type(describe_device),
        help=f"{', '.join(DEVICE_NAMES)}, cuda for this machine's GPU, or a TOML description",
    )
    profile.add_argument(
        "--measure", action="store_true", help="run each distinct op once on this machine"
    )
    profile.add_argument("--json", action="store_true", help="print JSON, not a table")
    return run(parser, argv)


def _profile(options: argparse.Namespace) -> None:
    model, args, kwargs = model_from_options(options)
    with contextlib.redirect_stdout(sys.stderr):
        profile = fxmeta.profile(
            model,
            args,
            kwargs,
            device=options.device,
            measure=options.measure,
            optimizer=OPTIMIZERS[options.optimizer],
            accumulate=options.accumulate,
            leaves=options.leaf,
        )
    print(json.dumps(profile.to_dict(), indent=2) if options.json else profile)
