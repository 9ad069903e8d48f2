"""The result of a search."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from torch import fx

from fxmeta import Dim
from fxmeta.costing import opaque_in
from fxmeta.graph import (
    LeafShape,
    Read,
    ancestors,
    batch_inputs,
    batch_sizes,
    node_meta,
    op_name,
    origin,
    places_of,
    read_symbols_in,
    select_rows,
    snapshot,
    spec_of,
    symbols_in,
    tensor_specs,
    write_back,
)
from fxmeta.hardware import format_bytes, format_seconds
from shardsolve.search.costs import CERTAIN, GRADIENTS, KEPT, ONCE, RESTING
from shardsolve.search.lengths import fixed_lengths
from shardsolve.search.rows import follow_rows
from shardsolve.search.sites import Site, find_sites, value_of
from shardsolve.spmd import (
    Layout,
    Mesh,
    P,
    R,
    Split,
    Strategy,
    V,
    build,
    check_mesh,
    communicates,
    format_layout,
    parse_layout,
    split_of,
    with_pairs,
)


@dataclass(frozen=True)
class Sharding:
    """How every op and parameter of one graph is split over a mesh.

    Attributes:
        mesh: The mesh's shape.
        batch: `"global"` if each rank is given the whole batch, `"local"` if its own rows.
        strategies: Each computing node's strategy, by name.
        stored: Each parameter's stored layout, which its optimizer state follows.
        regathered: The parameters that backward gathers again (ZeRO-3) and forward doesn't keep.
        inputs: The layouts of the inputs that aren't whole, by node name.
        outputs: The layout of each output, by node name.
        seconds: The search's estimate of a step's time.
        peak_bytes: Its estimate of the peak on a device.
        gap: How far above the optimum the objective may be, as a share of it.
    """

    mesh: Mesh
    batch: str
    strategies: Mapping[str, Strategy] = field(repr=False)
    stored: Mapping[str, Layout] = field(repr=False)
    regathered: frozenset[str] = field(repr=False)
    inputs: Mapping[str, Layout] = field(repr=False)
    outputs: Mapping[str, Layout] = field(repr=False)
    seconds: float = 0.0
    peak_bytes: int = 0
    gap: float = 0.0
    costs: Any = field(default=None, repr=False, compare=False)
    # With local batches, the symbols that no sharding lets differ between ranks, and why.
    fixed_lengths: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)

    @property
    def least_seconds(self) -> float:
        """A lower bound on a step's time: that of the products, attention and links alone."""
        return 0.0 if self.costs is None else float(self.costs[CERTAIN])

    @property
    def unruled(self) -> list[str]:
        """The ops that run whole because they have no rule."""
        lacking = (s.operation for s in self.strategies.values() if s.factors is None)
        ops = (o.target for o in lacking if not isinstance(o.target, Read | LeafShape))
        return sorted({op_name(op) for op in ops if op not in (snapshot, write_back)})

    @cached_property
    def shared_symbols(self) -> frozenset[str]:
        """The sizes that must be the same on all ranks for these ops to give the right result."""
        found = set(self.fixed_lengths)
        for strategy in set(self.strategies.values()):
            operation, factors = strategy.operation, strategy.part.factors
            sizes = [n for factor in factors for n, _ in factor.cuts]
            pairs = zip(strategy.choices, self.mesh, strict=True)
            is_repeated = any(choice is R and ranks > 1 for choice, ranks in pairs)
            # Replicas would part ways; a rule's own collectives would differ in size.
            mixes = communicates(strategy.calls[0][0]) and any(isinstance(n, int) for n in sizes)
            mixes &= not _sends_only_rows(strategy)
            if mixes or (is_repeated and any(spec.requires_grad for spec in operation.specs)):
                shapes = (*(x.sizes for x in operation.operands), *operation.results)
                sizes += [size for shape in shapes for size in shape]
            found |= symbols_in(sizes)
        return frozenset(found)

    def __str__(self) -> str:
        counts = Counter(
            (re.sub(r"\.\d+\.", ".*.", name), format_layout(x), name in self.regathered)
            for name, x in self.stored.items()
        )
        width = max((len(name) for name, _, _ in counts), default=0)
        lines = [
            f"Mesh {self.mesh}, estimated: {format_seconds(self.seconds)} a step, and a peak of "
            f"{format_bytes(self.peak_bytes)}; within {self.gap:.1%} of the optimum."
        ]
        for (name, layout, again), count in counts.items():
            regathered = ", gathered again" if again else ""
            repeats = f" ({count}x)" if count > 1 else ""
            lines.append(f"{name:{width}}  {layout}{regathered}{repeats}")
        if self.unruled:
            lines.append(f"Without a rule, and so run whole: {', '.join(self.unruled)}")
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """The decisions as plain data."""
        return {
            "mesh": list(self.mesh),
            "batch": self.batch,
            "stored": {name: format_layout(layout) for name, layout in self.stored.items()},
            "regathered": sorted(self.regathered),
            "strategies": {
                name: [str(c) for c in s.choices] for name, s in self.strategies.items()
            },
            "seconds": self.seconds,
            "peak_bytes": self.peak_bytes,
            "gap": self.gap,
        }

    @classmethod
    def from_dict(cls, graph: fx.GraphModule, data: Mapping[str, Any]) -> Sharding:
        """Read `to_dict`'s data for the same graph, with no search.

        Raises:
            ValueError: If the data doesn't fit the graph.
        """
        mesh, sites = check_mesh(data["mesh"]), find_sites(graph)
        shapes = {name: parameter.shape for name, parameter in graph.named_parameters()}
        for kind, ours, theirs in (
            ("op", {node.name for node in sites}, data["strategies"]),
            ("parameter", shapes, data["stored"]),
        ):
            if odd := set(ours) ^ set(theirs):
                raise ValueError(f"only one of the model and the plan has the {kind} {min(odd)!r}")
        stored = {name: parse_layout(text, mesh) for name, text in data["stored"].items()}
        for name, layout in stored.items():
            if any(isinstance(p, Split) and p.dim >= len(shapes[name]) for p in layout):
                raise ValueError(f"{name} can't be stored as {format_layout(layout)}")

        @cache
        def strategy(operation: Any, factors: Any, slices: Any, labels: tuple[str, ...]) -> Any:
            wholes = [R] if factors is None else [R, V, P] if factors.linear else [R, V]
            known: dict[str, Any] = {
                str(choice): choice for choice in (*wholes, *with_pairs(slices, factors))
            }
            if len(labels) != len(mesh) or not known.keys() >= set(labels):
                return None
            return build(operation, factors, tuple(known[label] for label in labels), mesh)

        strategies = {}
        for node, site in sites.items():
            labels = tuple(data["strategies"][node.name])
            strategies[node.name] = strategy(
                site.operation, site.factors, tuple(site.slices), labels
            )
            if strategies[node.name] is None:
                raise ValueError(f"{node.name} has no strategy {' '.join(labels)!r}")
        inputs, outputs = boundary_layouts(graph, sites, mesh, data["batch"])
        return cls(
            mesh, data["batch"], strategies, stored, frozenset(data["regathered"]),
            {node.name: x for node, x in inputs.items()},
            {node.name: x for node, x in outputs.items()},
            float(data["seconds"]), int(data["peak_bytes"]), float(data["gap"]),
            fixed_lengths=fixed_lengths(graph, sites) if data["batch"] == "local" else {},
        )  # fmt: skip


def _sends_only_rows(strategy: Strategy) -> bool:
    """Placed experts take any number of rows from each rank, if no rank shares another's tokens."""
    pairing = strategy.factors and strategy.factors.pairing
    if not pairing or not pairing.is_partner_free:
        return False
    return all(c is R or getattr(c, "factor", "") == pairing.factor for c in strategy.choices)


def least_turn_seconds(sharding: Sharding) -> float:
    """A solved sharding's `least_seconds` for one micro-batch, which may find its weights ready."""
    return float(sharding.costs[CERTAIN] - sharding.costs[ONCE])


def memory_parts(sharding: Sharding) -> tuple[int, int]:
    """A solved sharding's estimates of what the weights bring with them, and of activations."""
    return int(sharding.costs[RESTING] + sharding.costs[GRADIENTS]), int(sharding.costs[KEPT])


def check_batch(batch: object) -> None:
    """Refuse a kind of batch that doesn't exist."""
    if batch not in ("global", "local"):
        raise ValueError(f"batch must be 'global' or 'local', not {batch!r}")


def boundary_layouts(
    graph: fx.GraphModule, sites: dict[fx.Node, Site], mesh: Mesh, batch: str
) -> tuple[dict[fx.Node, Layout], dict[fx.Node, Layout]]:
    """The layouts of the inputs that aren't whole, and of all outputs."""
    check_batch(batch)
    results = [n for n in graph.graph.output_node().all_input_nodes if tensor_specs(n)]

    def everywhere(placement: Any) -> Layout:
        return tuple(placement if n > 1 else R for n in mesh)

    sums = {node: everywhere(P) for node in results if node_meta(node).get("is_sum")}
    if batch == "global":
        return {}, dict.fromkeys(results, everywhere(R)) | sums
    inputs = batch_inputs(graph)
    if not inputs:
        raise ValueError("batch='local' needs an input with rows. batch_dims says where they are.")
    flow, sizes = follow_rows(sites, inputs), batch_sizes(graph)

    def rows(node: fx.Node) -> Any:
        if node.op == "call_function" and "batch_dim" in (meta := node_meta(node)):
            return R if meta["batch_dim"] is None else Split(meta["batch_dim"])
        source, index = value_of(node)
        if source.op == "placeholder" and source in inputs:
            return Split(inputs[source])
        if (site := sites.get(source)) and site.factors:
            places = site.factors.outputs[index]
            cuts = [
                split_of(s, places[s.factor])
                for s, is_batch in site.slices.items()
                if is_batch and s.factor in places
            ]
            if cuts:
                return min(cuts, key=lambda split: split.dim)
        # With no rule to tell, sizes do. A plain number may be the batch's by chance.
        spec, usual = spec_of(node), set(inputs.values())
        dims = [d for d, size in enumerate(spec.sizes) if size in sizes]
        dims = [d for d in dims if d in usual] or [d for d in dims if symbols_in([spec.sizes[d]])]
        varies = getattr(opaque_in(source.target), "has_varying_shapes", False)
        if dims and not varies and ((source, index) in flow.rows or not _reads_inputs(source)):
            return Split(dims[0])
        if (
            reason := origin(source)
            if varies and spec.sizes
            else _picked_across_ranks(node, spec.sizes)
        ):
            raise ValueError(
                f"The model returns what {reason} picks by value from all ranks' rows. With "
                "batch='local' that can't be told apart by rank: return it with a mask, compute "
                "the loss in the model, or use batch='global'."
            )
        # Each rank may use a whole output in its own loss, so its gradients are summed.
        return V if spec.requires_grad else R

    given = {node: everywhere(Split(dim)) for node, dim in inputs.items()}
    return given, {node: everywhere(rows(node)) for node in results} | sums


def _picked_across_ranks(node: fx.Node, sizes: tuple[Dim, ...]) -> str | None:
    """The op whose number of picked elements is one of a value's sizes, if there is one."""
    picks = (n for n in ancestors(node) if n.target in (select_rows, places_of)) if sizes else ()
    for pick in picks:
        count = spec_of(pick).sizes[0]
        if count in sizes or symbols_in([count]) & symbols_in(read_symbols_in(sizes)):
            return origin(pick)
    return None


def _reads_inputs(node: fx.Node) -> bool:
    """Whether a node depends on an input tensor, and not on sizes and weights alone."""
    seen, pending = {node}, [node]
    while pending:
        if (current := pending.pop()).op == "placeholder" and tensor_specs(current):
            return True
        pending += (sources := set(current.all_input_nodes) - seen)
        seen |= sources
    return False
