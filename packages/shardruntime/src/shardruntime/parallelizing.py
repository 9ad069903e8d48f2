"""One call from a model to a module that trains across ranks."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import fxmeta
from ckptsolve.batching import MicroBatches
from ckptsolve.staging import check_compile
from fxmeta import PlannedModule
from fxmeta.costing import OptimizerFactory, measuring_within
from fxmeta.graph import BatchDims, BatchFinder, check_model, normalize_call
from fxmeta.tracing import Leaves, Precision
from shardruntime.planner import (
    Fusions,
    PlanningDispatcher,
    Request,
    calibrated,
    calibration_room,
    check_options,
    device_budget,
    guess_cluster,
    noting_refusal,
    precision_name,
    retried_cluster,
    shared_host_bandwidth,
    shared_host_budget,
)
from shardruntime.plans import Plan
from shardruntime.running import (
    MeshLike,
    Peers,
    check_optimizer,
    join_world,
    open_mesh,
    shape_of,
    sharding_of,
)
from shardruntime.weights import Init, check_preparable, prepare_shards
from shardsolve import Cluster, describe_cluster
from shardsolve.search import mesh_shapes
from shardsolve.spmd import Pins


def parallelize(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: MeshLike = None,
    budget: int | str | None = None,
    strategy: str = "auto",
    batch: str = "global",
    batch_dims: BatchDims = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    measure: bool = True,
    output: Callable[[Any], Any] | None = None,
    leaves: Leaves = (),
    precision: Precision = None,
    init: Init = None,
    pins: Pins | None = None,
    cluster: Cluster | str | os.PathLike[str] | None = None,
    solver: str = "auto",
    compile: bool = False,
    time_limit: float = 60.0,
    scratch_dir: str | os.PathLike[str] | None = None,
    host_budget: int | str | None = None,
    micro_batches: MicroBatches = "auto",
    offload: str = "activations",
) -> PlannedModule[Plan]:
    """Make a model train across ranks within a memory budget, as fast as it can.

    Call it on every rank. Rank 0 plans, and all ranks start from its weights. The model's
    parameters become `DTensor`s. The result is called like the model, gives the numbers of one
    process on the whole batch, and has the predictions in `.plan`. If it raises, it does so on
    every rank, and the model is as it was.

    Example:
        ```python
        model = shardruntime.parallelize(model, kwargs=batch, batch="local", budget="38GiB")
        optimizer = torch.optim.AdamW(model.parameters())
        model(**batch).loss.backward()
        ```

    Args:
        model: The model: on the CPU, on this rank's GPU, or on `meta` with `init`.
        args: Positional arguments of the largest batch.
        kwargs: Its keyword arguments.
        mesh: A `DeviceMesh`, or a shape of one to three axes. By default the planner picks a shape
            over all ranks. The default process group is started if there is none.
        budget: Bytes for each device, or text such as `"38GiB"`. It covers weights, gradients,
            optimizer state, inputs, activations, workspace and communication buffers. By default
            it is what the device has free, and a GPU never gets more than that.
        strategy: `"auto"`, or the preset `"data"`, `"fsdp"`, `"tensor"` or `"pipeline"`, whose
            stages lie along the first mesh axis.
        batch: `"global"` if every rank passes the same whole batch, `"local"` if each passes its
            own rows, as with `DistributedSampler`. The example is of the same kind.
        batch_dims: The dimension of each input that holds its rows, as `vmap`'s `in_dims`: one
            number, a tuple for `args`, or a dict by keyword. `None` in those is an input without
            rows. By default it is dimension 0, with a warning if the model puts that in doubt.
        plan: A `Plan` or its file, to run with no search.
        optimizer: Builds the optimizer that you will use from parameters; `None` for none. It may
            pick among them by shape, and return several.
        accumulate: Whether gradients from an earlier batch are there during the step.
        measure: Measure the links, and each distinct op once, instead of using descriptions.
        output: Picks the part of the model's result to keep, such as `lambda out: out.loss`, so
            that logits are never gathered or held.
        leaves: Submodules that run as they are: paths, patterns or classes.
        precision: A dtype, such as `"bf16"`, to compute and communicate in. Stored weights,
            gradients and optimizer state keep theirs.
        init: For a model on `meta`: a function that initialises one module, as for `Module.apply`,
            or a safetensors file or folder.
        pins: Stored layouts by parameter or module pattern, such as `{"*.mlp": "R,S0"}`.
        cluster: A description to take the links from, instead of measuring them.
        solver: As for `ckptsolve.fit`.
        compile: Run the light ops of each stage through `torch.compile`.
        time_limit: Seconds that any one sharding search may take.
        scratch_dir: On CPUs, the folder that this rank's offloaded tensors go to.
        host_budget: The most that one rank offloads, to host memory or to that folder. By default
            a node's ranks share three quarters of what is free there.
        micro_batches: The number of parts to run the batch in, with the whole batch's numbers.
            `"auto"` splits it where that is faster than recomputing or offloading.
        offload: What may leave the devices: `"activations"`, `"none"`, or `"all"`, which adds
            weights, gradients and optimizer state where the budget needs that.

    Raises:
        BudgetError: If nothing fits. The same call succeeds with its `minimum_bytes`.
        CaptureError: If the model does something that a graph can't reproduce.
    """
    check_model(model)
    on = next((p.device for p in model.parameters()), None)
    world = mesh if isinstance(mesh, DeviceMesh) else open_mesh(join_world(on), shape_of(mesh))
    peers = Peers(world)

    def checked() -> tuple[int | None, int | None, Cluster | None]:
        check_options(strategy, batch, solver, time_limit, micro_batches, offload)
        BatchFinder(batch_dims, model).check(normalize_call(args, kwargs))
        check_preparable(model, init)
        check_compile(compile, measure)
        nbytes, host = (None if n is None else fxmeta.parse_bytes(n) for n in (budget, host_budget))
        return nbytes, host, None if cluster is None else describe_cluster(cluster)

    nbytes, host, links = peers.together(checked)
    saved = peers.lead(lambda: plan if isinstance(plan, Plan | None) else Plan.load(plan))
    options = {"batch": batch, "batch_dims": batch_dims, "measure": measure}
    options |= {"cluster": links is not None, "solver": solver, "offload": offload}
    peers.agree(
        options | {"init": init and callable(init)}, "Pass the same arguments on all ranks."
    )
    check_optimizer(optimizer, model, peers)
    given = [n for n in peers.gather(nbytes) if n is not None]
    links = links or (saved.cluster if saved else None)
    is_calibrated = measure and links is None
    if is_calibrated and given:
        links = retried_cluster(peers, min(given))
    with measuring_within(calibration_room(model, peers, min(given, default=None))):
        described = _cluster(world, mesh is None, links, measure)
        may_copy = offload == "all" or (offload != "none" and solver in ("auto", "pofo"))
        is_shared = measure and world.size() > 1 and may_copy
        host_bandwidth = shared_host_bandwidth(peers, scratch_dir) if is_shared else None
    shape = shape_of(mesh) or (saved.mesh if saved else None)
    shapes = mesh_shapes(shape, world.size(), described, pins)
    # A mesh that the planner picks is opened only then.
    unopened = max((len(s) for s in shapes if s != tuple(world.shape)), default=0)
    wanted = min(given) if given else saved.budget if saved else None
    request = Request(
        shape, world.size(), described,
        device_budget(peers, model, described.device, wanted, unopened),
        strategy=strategy, batch=batch, optimizer=optimizer, accumulate=accumulate, pins=pins,
        solver=solver, measure=measure, compile=compile, precision=precision_name(precision),
        time_limit=time_limit, scratch_dir=scratch_dir, micro_batches=micro_batches,
        host_budget=shared_host_budget(peers, host, scratch_dir), host_bandwidth=host_bandwidth,
        offload=offload,
    )  # fmt: skip
    if saved:
        request = _request_for(saved, request)
    capture = partial(
        fxmeta.capture, output=output, leaves=leaves, precision=request.precision,
        device=peers.device,
    )  # fmt: skip
    dispatcher = PlanningDispatcher(model, peers, request, capture, saved, batch_dims)
    with torch.enable_grad(), noting_refusal(peers, described) if is_calibrated else nullcontext():
        first = dispatcher.plan_for(peers.together(lambda: normalize_call(args, kwargs)))
    sharding = sharding_of(first.runner.graph)
    if mesh is None:
        peers = Peers(open_mesh(world.device_type, sharding.mesh))
    prepare_shards(model, sharding, peers.mesh, init, dispatcher.residence.stored)
    dispatcher.settle(peers)
    return PlannedModule(dispatcher)


def _cluster(world: DeviceMesh, is_free: bool, links: Cluster | None, measure: bool) -> Cluster:
    """This job's devices, with links that are given, measured or guessed."""
    guess = guess_cluster(Peers(world))
    if links is not None:
        is_alike = links.device.kind == guess.device.kind
        return links if is_alike else replace(links, device=guess.device)
    if not measure:
        return guess
    nodes, rest = divmod(world.size(), guess.devices_per_node)
    if is_free and nodes > 1 and not rest:
        world = open_mesh(world.device_type, (nodes, guess.devices_per_node))
    return calibrated(world)


def _request_for(saved: Plan, request: Request) -> Request:
    """A saved plan brings its own settings. Those that the call gives too must agree."""
    conflicts = {
        f"the mesh {saved.mesh}, and this job has {request.devices} rank(s) as {request.mesh}": (
            request.mesh != saved.mesh or math.prod(saved.mesh) != request.devices
        ),
        f"batch={saved.batch!r}": request.batch != saved.batch,
        f"strategy={saved.strategy!r}": request.strategy not in ("auto", saved.strategy),
        f"precision={saved.precision!r}": request.precision not in (None, saved.precision),
        f"micro_batches={saved.micro_batches}": (
            request.micro_batches not in ("auto", saved.micro_batches)
        ),
        "accumulate=False": request.accumulate and not saved.accumulate,
        "compile=False": request.compile and not saved.compile,
        "offload='all'": request.offload == "none" and "offloaded" in saved.decisions,
        "its own layouts, so pins= can't apply": bool(request.pins),
    }
    for what, differs in conflicts.items():
        if differs:
            raise ValueError(f"The plan doesn't suit this call: it was made for {what}.")
    kept = {
        name: getattr(saved, name) for name in ("strategy", "accumulate", "precision", "compile")
    }
    kept |= {"offload": "all"} if "offloaded" in saved.decisions else {}
    check_compile(saved.compile, request.measure)
    fusions = Fusions(*(saved.decisions.get(key, False) for key in Fusions._fields))
    return replace(request, saved_fusions=fusions, **kept)
