"""From a plan's saved decisions back to the plan."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from ckptsolve.chains import Schedule
from ckptsolve.staging.cuts import inside_an_op
from ckptsolve.staging.dataflow import Dataflow
from ckptsolve.staging.plan import Plan
from ckptsolve.staging.prediction import note_schedule, predict
from ckptsolve.staging.stages import Stages
from fxmeta.costing import OptimizerFactory, resting_memory
from fxmeta.graph import node_meta


def restore(
    graph: fx.GraphModule,
    data: Mapping[str, Any],
    *,
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    measure: bool = False,
    bandwidth: float = 0.0,
) -> Plan:
    """Rebuild a plan from `Plan.to_dict()` without solving. What runs depends on `data` alone.

    Args:
        graph: The annotated graph, or an equal one.
        data: The decisions.
        optimizer: As for `solve`.
        accumulate: As for `solve`.
        measure: As for `solve`.
        bandwidth: As for `solve`; by default the device description's, if the plan offloads.

    Raises:
        ValueError: If the data is malformed, or doesn't suit the graph.
    """
    flow = Dataflow(graph)
    if not isinstance(data, Mapping) or not all(
        isinstance(data.get(key), list | tuple) for key in ("cuts", "redo", "steps")
    ):
        raise ValueError("a saved schedule has the lists 'cuts', 'redo' and 'steps'")
    position = {node.name: i for i, node in enumerate(flow.calls)}

    def positions(names: Any) -> list[int]:
        for name in names if isinstance(names, list | tuple) else [None]:
            if not isinstance(name, str) or name not in position:
                raise ValueError(f"the saved schedule names {name!r:.80}, which the graph lacks")
        return [position[name] for name in names]

    cuts = positions(data["cuts"])
    if cuts != sorted(set(cuts) - {0} - inside_an_op(flow)):
        raise ValueError("the saved schedule's cuts are out of order, or split an op")
    if len(data["redo"]) != len(cuts) + 1:
        raise ValueError(f"'redo' must have one list for each of the {len(cuts) + 1} stages")
    choices = []
    bounds = itertools.pairwise([0, *cuts, len(flow.calls)])
    for (start, stop), names in zip(bounds, data["redo"], strict=True):
        for i in positions(names):
            if not start <= i < stop or node_meta(flow.calls[i]).get("once"):
                raise ValueError(f"{flow.calls[i].name} cannot be redone in that stage")
        choices.append([frozenset(flow.calls[i] for i in positions(names))])
    entries = [[*e, 0] if isinstance(e, list | tuple) else e for e in data["steps"]]
    schedule, stages = Schedule.from_json(entries), Stages(graph, flow, cuts, choices)
    resting = resting_memory(graph, optimizer, measure)
    bandwidth = bandwidth or stages.device.host_bandwidth
    return note_schedule(predict(stages, schedule, resting, accumulate, bandwidth))
