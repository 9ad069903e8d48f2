"""The `fxmeta` command."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import fxmeta
from fxmeta.cli.advice import advice, advice_text
from fxmeta.cli.commands import (
    OPTIMIZERS,
    Parser,
    add_model_options,
    model_from_options,
    option_type,
    run,
)
from fxmeta.cli.loading import Example, UntakenOptionError, is_script
from fxmeta.graph import batch_inputs, flatten, input_names, leaf_names, normalize_call, unflatten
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
    example = model_from_options(options)
    profile_of = partial(
        fxmeta.profile,
        device=options.device,
        measure=options.measure,
        optimizer=OPTIMIZERS[options.optimizer],
        accumulate=options.accumulate,
        leaves=options.leaf,
        precision=options.precision,
    )
    with contextlib.redirect_stdout(sys.stderr):
        profile = profile_of(*example)
    if not options.json:
        print(profile, flush=True)
    data = profile.to_dict()
    if not profile.fits:
        rows = options.batch_size or data["workload"]["rows"]
        resized = _resizer(options, example, profile)

        def peak_of(size: int) -> int:
            if size == rows and (options.batch_size or not is_script(options.model)):
                return profile.peak_bytes
            return profile_of(*resized(size)).peak_bytes

        # The first profile has given any warnings.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            data["advice"] = advice(profile, peak_of, options)
    if options.json:
        print(json.dumps(data, indent=2))
    elif not profile.fits:
        print(f"\n{advice_text(data['advice'])}")


def _resizer(
    options: argparse.Namespace, example: Example, profile: fxmeta.Profile
) -> Callable[[int], Example]:
    """Gives the example as `--batch-size` would; or, for a function without one, its first rows."""
    names = input_names(profile.graph)
    dims = {names[node]: dim for node, dim in batch_inputs(profile.graph).items()}

    def resized(rows: int) -> Example:
        try:
            return model_from_options(argparse.Namespace(**vars(options) | {"batch_size": rows}))
        except UntakenOptionError:
            leaves, structure = flatten(normalize_call(*example[1:]))
            named = zip(leaf_names(structure), leaves, strict=True)
            cut = [x.narrow(dims[name], 0, rows) if name in dims else x for name, x in named]
            args, kwargs = unflatten(cut, structure)
            return example[0], args, kwargs

    return resized
