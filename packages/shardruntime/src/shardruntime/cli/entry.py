"""The `shardruntime` command."""

from __future__ import annotations

import argparse
import ast
import contextlib
import json
import math
import operator
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ckptsolve.batching import check_micro_batches
from ckptsolve.placing import OFFLOADS
from ckptsolve.staging import SOLVERS
from fxmeta import parse_bytes
from fxmeta.cli import (
    OPTIMIZERS,
    Parser,
    add_model_options,
    is_script,
    model_from_options,
    option_type,
    run,
)
from fxmeta.graph import BatchFinder
from fxmeta.hardware import write_atomically
from shardruntime.cli.launching import launched_ranks, on_ranks
from shardruntime.cli.sizing import parse_clusters, parse_counts, survey, survey_data, survey_text
from shardruntime.cli.verification import verdict_text, verify
from shardruntime.planner import STRATEGIES, Sizer, calibrate, plan
from shardruntime.plans import Plan
from shardruntime.running import join_world, open_mesh
from shardsolve import Cluster, describe_cluster
from shardsolve.spmd import CLUSTER_NAMES, check_mesh


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. The status is 1 for a failure, and 2 for wrong usage."""
    parser = Parser(prog="shardruntime", description="Plan, inspect and check sharded training.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Callable[..., Any], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(command=function)
        added.add_argument("--json", action="store_true", help="print JSON, not text")
        return added

    mesh: Any = {"type": option_type(_mesh), "metavar": "SHAPE"}
    written: Any = {"type": option_type(_writable), "metavar": "FILE"}
    own_ranks = "such as 2 or 2x2 (default: torchrun's ranks, else every GPU, else 2 CPU ranks)"

    planning = command("plan", _plan, "plan for a cluster from its description, with no device")
    _add_planning_options(planning)
    planning.add_argument("--mesh", **mesh, help="such as 8x8 (default: search for a shape)")
    planning.add_argument(
        "--devices", type=int, metavar="N", help="without --mesh (default: a node)"
    )
    clusters = f"{', '.join(CLUSTER_NAMES)}, or a TOML description"
    planning.add_argument(
        "--cluster", type=option_type(describe_cluster), required=True, help=clusters
    )
    planning.add_argument("-o", "--output", **written, help="save the plan here")
    planning.add_argument("--report", **written, help="write an HTML report here")

    sizing = command("size", _size, "tell which kinds and counts of devices fit, and how fast")
    _add_planning_options(sizing, has_mesh=False)
    sizing.add_argument(
        "--cluster",
        type=option_type(parse_clusters),
        action="extend",
        required=True,
        help=f"one or more, as in a100,h100: {clusters}",
    )
    sizing.add_argument(
        "--devices",
        type=option_type(parse_counts),
        metavar="N,N",
        help="the counts to try (default: 1,2,4,8,16, then doubling until one fits)",
    )
    sizing.add_argument(
        "--thorough", action="store_true", help="search every mesh, as plan does, which is slower"
    )

    showing = command("show", _show, "print a saved plan")
    showing.add_argument("plan", metavar="PLAN", help="a plan file")
    showing.add_argument("--report", **written, help="write an HTML report here")

    calibrating = command("calibrate", _calibrate, "measure this cluster into a description")
    calibrating.add_argument("--mesh", **mesh, help=own_ranks)
    calibrating.add_argument("-o", "--output", **written, help="save the description here")

    verifying = command("verify", _verify, "run a step on real ranks, and check it")
    _add_planning_options(verifying)
    verifying.add_argument("--mesh", **mesh, help=own_ranks)
    verifying.add_argument("--plan", metavar="FILE", help="run this plan instead of making one")
    return run(parser, argv)


def _add_planning_options(parser: argparse.ArgumentParser, has_mesh: bool = True) -> None:
    add_model_options(parser)
    add = parser.add_argument_group("the plan").add_argument
    add("--budget", type=option_type(parse_bytes), help="for each device, such as 70GiB")
    add(
        "--offload",
        choices=OFFLOADS,
        default="activations",
        help="what may leave a device; all adds weights, gradients and optimizer state",
    )
    add("--host-budget", type=option_type(parse_bytes), help="what each device may offload")
    add("--compile", action="store_true", help="run light ops through torch.compile")
    add("--strategy", choices=STRATEGIES, default="auto", help="default: auto")
    add(
        "--micro-batches",
        type=option_type(_micro_batches),
        default="auto",
        metavar="N",
        help="default: auto",
    )
    add("--solver", choices=SOLVERS, default="auto", help="default: auto")
    add("--local-batch", action="store_true", help="the batch is one rank's, as batch='local'")
    add(
        "--batch-dims",
        type=option_type(_batch_dims),
        metavar="DIMS",
        help="where the inputs' rows are, such as 1, '1,None' or \"{'x': 1}\"",
    )
    add("--keep", choices=("loss", "all"), help="outputs (default: a script's all, else the loss)")
    if has_mesh:
        add(
            "--pin",
            type=option_type(_pin),
            action="append",
            metavar="PATTERN=LAYOUT",
            help="a stored layout",
        )


def _mesh(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,6}( *[xX*,] *[0-9]{1,6})*", text.strip()):
        raise ValueError(f"expected a shape such as 8 or 4x8, not {text!r}")
    return check_mesh(tuple(map(int, re.findall(r"[0-9]+", text))))


def _batch_dims(text: str) -> Any:
    try:
        return BatchFinder(ast.literal_eval(text.strip())).batch_dims
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        raise ValueError(f"expected 1, '1,None' or \"{{'x': 1}}\", not {text!r:.80}") from None


def _micro_batches(text: str) -> Any:
    value = int(text) if re.fullmatch(r"[0-9]{1,9}", text.strip()) else text
    check_micro_batches(value)
    return value


def _pin(text: str) -> tuple[str, str]:
    pattern, _, layout = text.rpartition("=")
    if not pattern:
        raise ValueError(f"expected a pattern and a layout, as in '*.mlp=R,S0', not {text!r}")
    return pattern, layout


def _writable(path: str) -> str:
    """Checked first, so that no planning is lost to a typo."""
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
        raise ValueError(f"{path} is a folder, or lies in one that doesn't exist")
    return path


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    keep = options.keep or ("all" if is_script(options.model) else "loss")
    return {
        "budget": options.budget,
        "offload": options.offload,
        "host_budget": options.host_budget,
        "compile": options.compile,
        "strategy": options.strategy,
        "micro_batches": options.micro_batches,
        "solver": options.solver,
        "precision": options.precision,
        "batch": "local" if options.local_batch else "global",
        "batch_dims": options.batch_dims,
        "optimizer": OPTIMIZERS[options.optimizer],
        "accumulate": options.accumulate,
        "output": operator.attrgetter("loss") if keep == "loss" else None,
        "leaves": options.leaf,
    } | ({"pins": dict(options.pin)} if getattr(options, "pin", None) else {})


def _plan(options: argparse.Namespace) -> None:
    model, args, kwargs = model_from_options(options)
    where = {"mesh": options.mesh, "devices": options.devices, "cluster": options.cluster}
    with contextlib.redirect_stdout(sys.stderr):
        made = plan(model, args, kwargs, **where, **_settings(options))
    if options.output:
        made.save(options.output)
    _present(made, options)


def _size(options: argparse.Namespace) -> None:
    sizer = Sizer(*model_from_options(options), thorough=options.thorough, **_settings(options))
    with contextlib.redirect_stdout(sys.stderr):
        found = survey(sizer, list(dict.fromkeys(options.cluster)), options.devices)
    print(json.dumps(survey_data(found), indent=2) if options.json else survey_text(found))


def _show(options: argparse.Namespace) -> None:
    saved = Plan.load(options.plan)
    if (
        options.report
        and os.path.exists(options.report)
        and os.path.samefile(options.report, options.plan)
    ):
        raise ValueError(f"the report would overwrite the plan {options.plan}")
    _present(saved, options)


def _present(shown: Plan, options: argparse.Namespace) -> None:
    if options.report:
        write_atomically(options.report, shown.to_html())
    print(json.dumps(shown.to_dict()) if options.json else shown)


def _shape(options: argparse.Namespace) -> tuple[int, ...]:
    return options.mesh or (launched_ranks() or torch.cuda.device_count() or 2,)


def _measure_cluster(shape: tuple[int, ...]) -> Cluster:
    return calibrate(open_mesh(join_world(), shape))


def _calibrate(options: argparse.Namespace) -> None:
    shape = _shape(options)
    if cluster := on_ranks(math.prod(shape), _measure_cluster, shape):
        if options.output:
            write_atomically(options.output, cluster.to_toml())
        print(json.dumps(cluster.to_dict(), indent=2) if options.json else cluster.to_toml())


def _verify(options: argparse.Namespace) -> int:
    saved = Plan.load(options.plan) if options.plan else None
    shape = options.mesh or (saved.mesh if saved else _shape(options))
    settings = _settings(options) | {"mesh": shape, "plan": saved}
    if saved:
        settings["batch"] = saved.batch
    found = on_ranks(
        math.prod(shape), _verify_quietly, partial(model_from_options, options, "cpu"), settings
    )
    if found is not None:
        print(json.dumps(found, indent=2) if options.json else verdict_text(found))
    return int(found is not None and not found["ok"])


def _verify_quietly(*args: Any) -> dict[str, Any]:
    with contextlib.redirect_stdout(sys.stderr):
        return verify(*args)
