"""A plan's decisions, as its file has them.

From format 2 a node is known by its *key*: the module that called the op, the op, and which of that
module's calls of that op it is, as in `layers.3.mlp:linear:2`. A change elsewhere in the graph
leaves a key as it was. Format 1 has the nodes' names, which any earlier node can change.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import fx

import ckptsolve
from ckptsolve.staging import has_chunked_loss
from fxmeta import Size
from fxmeta.graph import node_meta, op_name
from shardruntime.plans.fields import PlanFields
from shardruntime.running import Bucket, RankBody, sharding_of
from shardsolve import Sharding
from shardsolve.spmd import format_layout

PARTS = ("head", "body", "tail")


def node_keys(graph: fx.GraphModule) -> dict[str, str]:
    """The key of each computing node, by its name."""
    calls: Counter[str] = Counter()
    keys = {}
    for node in graph.graph.nodes:
        if node.op == "call_function":
            # Readers in any module share one node for a size.
            module = "" if isinstance(node.target, Size) else node_meta(node).get("module", "")
            calls[call := f"{module}:{op_name(node.target)}"] += 1
            keys[node.name] = f"{call}:{calls[call]}"
    return keys


def write_decisions(
    graph: fx.GraphModule, sharding: Sharding, schedule: ckptsolve.Plan, buckets: Sequence[Bucket]
) -> dict[str, Any]:
    """Decisions for a captured graph, in the present format."""
    return {"sharding": _written_sharding(graph, sharding), **_written_schedule(schedule, buckets)}


def write_split_decisions(
    body: RankBody,
    end_shardings: Sequence[Sharding | None],
    holds_gathered: bool,
    cuts: Sequence[str],
    schedules: Sequence[tuple[ckptsolve.Plan, Sequence[Bucket]]],
) -> dict[str, Any]:
    """The same with micro-batches. `sharding` has only the stored layouts, for all parts."""
    split, keys = body.split, node_keys(body.graph)
    shardings = end_shardings[0], sharding_of(body.graph), end_shardings[1]
    parts = {
        name: _written_sharding(part.graph, sharding)
        for name, part, sharding in zip(
            PARTS, (split.head, split.body, split.tail), shardings, strict=True
        )
        if part and sharding
    }
    for part in parts.values():
        del part["stored"]
    stages = [_written_schedule(*each) for each in schedules]
    return {
        "sharding": {"stored": {name: format_layout(x) for name, x in body.stored.items()}},
        "chunked_loss": any(stage["chunked_loss"] for stage in stages),
        "micro_batches": body.count,
        "holds_gathered": holds_gathered,
        "parts": parts,
        "cuts": [keys[name] for name in cuts],
        "stages": stages,
    }


def _written_sharding(graph: fx.GraphModule, sharding: Sharding) -> dict[str, Any]:
    return _renamed_sharding(sharding.to_dict(), node_keys(graph).__getitem__)


def _written_schedule(schedule: ckptsolve.Plan, buckets: Sequence[Bucket]) -> dict[str, Any]:
    local_keys = node_keys(local := schedule.stages.graph)
    return {
        "chunked_loss": has_chunked_loss(local),
        "schedule": _renamed_schedule(schedule.to_dict(), local_keys.__getitem__),
        "buckets": _renamed_buckets(buckets, local_keys.__getitem__),
    }


def read_sharding(saved: PlanFields, graph: fx.GraphModule, part: str | None = None) -> Sharding:
    """A plan's sharding of the graph that it was made for, or of one of its `PARTS`.

    Raises:
        ValueError: If it is for another graph.
    """
    data = saved.decisions["sharding"]
    if part is not None:
        if part not in saved.decisions["parts"]:
            raise ValueError(f"the plan has no {part}")
        data = {**saved.decisions["parts"][part], **data}
    return Sharding.from_dict(graph, _renamed_sharding(data, _name_finder(saved, graph)))


def read_cuts(saved: PlanFields, body: fx.GraphModule) -> list[str]:
    """The names of the nodes of a per-rank body at which its stages start."""
    return list(map(_name_finder(saved, body), saved.decisions["cuts"]))


def read_schedule(
    saved: PlanFields, decisions: Mapping[str, Any], local: fx.GraphModule
) -> tuple[dict[str, Any], list[Bucket]]:
    """The schedule, as `restore` takes it, and the buckets, in a plan's or stage's decisions."""
    name_of = _name_finder(saved, local)
    return _renamed_schedule(decisions["schedule"], name_of), _renamed_buckets(
        decisions["buckets"], name_of
    )


def surviving_strategies(saved: PlanFields, graph: fx.GraphModule) -> dict[str, list[str]]:
    """By node name, a plan's strategies for those of its ops that a changed graph still has."""
    if saved.version == 1 or "stages" in saved.decisions:
        return {}
    strategies = saved.decisions["sharding"]["strategies"]
    return {name: strategies[key] for name, key in node_keys(graph).items() if key in strategies}


def _name_finder(saved: PlanFields, graph: fx.GraphModule) -> Callable[[str], str]:
    keys = node_keys(graph)
    names = {name if saved.version == 1 else key: name for name, key in keys.items()}

    def name_of(key: str) -> str:
        if key not in names:
            raise ValueError(f"the plan names the op {key!r:.200}, which the graph lacks")
        return names[key]

    return name_of


def _renamed_sharding(data: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    return {**data, "strategies": {rename(op): way for op, way in data["strategies"].items()}}


def _renamed_schedule(data: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    redo = [list(map(rename, nodes)) for nodes in data["redo"]]
    return {**data, "cuts": list(map(rename, data["cuts"])), "redo": redo}


def _renamed_buckets(buckets: Iterable[Any], rename: Callable[[str], str]) -> list[Bucket]:
    return [
        Bucket(backward, start, finish, tuple(map(rename, nodes)))
        for backward, start, finish, nodes in buckets
    ]
