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
from shardruntime.running import Bucket
from shardsolve import Sharding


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
    local = schedule.stages.graph
    whole_keys, local_keys = node_keys(graph), node_keys(local)
    return {
        "sharding": _renamed_sharding(sharding.to_dict(), whole_keys.__getitem__),
        "chunked_loss": has_chunked_loss(local),
        "schedule": _renamed_schedule(schedule.to_dict(), local_keys.__getitem__),
        "buckets": _renamed_buckets(buckets, local_keys.__getitem__),
    }


def read_sharding(saved: PlanFields, graph: fx.GraphModule) -> Sharding:
    """A plan's sharding of the graph that it was made for. Raises `ValueError` for another."""
    data = _renamed_sharding(saved.decisions["sharding"], _name_finder(saved, graph))
    return Sharding.from_dict(graph, data)


def read_schedule(saved: PlanFields, local: fx.GraphModule) -> tuple[dict[str, Any], list[Bucket]]:
    """A plan's schedule, as `restore` takes it, and its buckets, for its per-rank graph."""
    decisions, name_of = saved.decisions, _name_finder(saved, local)
    return _renamed_schedule(decisions["schedule"], name_of), _renamed_buckets(
        decisions["buckets"], name_of
    )


def surviving_strategies(saved: PlanFields, graph: fx.GraphModule) -> dict[str, list[str]]:
    """By node name, a plan's strategies for those of its ops that a changed graph still has."""
    if saved.version == 1:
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
