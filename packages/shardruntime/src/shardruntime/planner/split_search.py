"""The planner's choices of micro-batches and pipeline stages, beside those of `search.py`.

    choice                      options                          lower bound
    micro-batches               each half the size of the last   the last one's ideal time
    or a pipeline, with those   stages along a mesh's axis 0     even stages, and their bubble
    the body's sharding         shardsolve.frontier              as for a whole batch
    gathered weights            held, or gathered each time      all nodes, and the held ones' links
    a pipeline's cuts           the best for a few prices        its stages keeping everything
    each stage's schedule       as for a whole batch

Each size takes a search for shardings, so sizes whose activations are far beyond the budget are
passed over. A pipeline's stages each take the fastest schedule that fits. Both only leave out plans
that don't fit, so a larger budget still never gives a slower plan.

Under `"auto"` a plan is not credited with less time than a simpler one that it can't really beat.
The margins below say which, and keep the search away from what could only win by a hair.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

from torch import fx

from ckptsolve.batching import (
    SPLITTING_SOLVERS,
    UnsplittableError,
    forward_seconds,
    halvings,
    waiting_bytes,
)
from ckptsolve.staging import (
    ROUNDING,
    Branch,
    Forms,
    ScheduleOptions,
    computing_seconds,
    described_seconds,
    fastest_leaf,
    mapped,
    smallest_plan,
)
from fxmeta.graph import batch_inputs, spec_of
from shardruntime.passes import StageCutter, gathers_weights
from shardruntime.planner.request import PIPELINE, Request
from shardruntime.planner.room import weights_to_train
from shardruntime.planner.search import Bucketing, Solution, schedule_options, shardings_for
from shardruntime.planner.split_costs import SplitSolution, StageCosts, StepCosts
from shardruntime.planner.split_lowering import SplitLowering
from shardruntime.planner.timing import Timing
from shardruntime.running import RankBody, sharding_of
from shardsolve import Layout, Sharding
from shardsolve.search import (
    Goal,
    ShardingSearch,
    least_turn_seconds,
    memory_parts,
    mesh_shapes,
    refuse_ragged,
)
from shardsolve.spmd import Mesh, R, format_layout, resolve_pins

# No pipeline's stages are perfectly even, and its sends aren't hidden.
PIPELINE_MARGIN = 1.08
# With fewer rows than ranks a micro-batch must be split in other ways, which send activations.
FEW_ROWS_MARGIN = 1.5
# A size is passed over if only this share of its activations fits. The next one does better.
LEAST_KEPT_SHARE = 1 / 4
# Of the ILP's estimate for weights, gradients and state, which also counts some temporaries.
SURE_SHARE = 0.9
AMPLE_PER_STAGE = 16
# What a stage's memory counts for in the choice of cuts, beside its time.
MEMORY_PRICES = (0.0, 0.25, 100.0)

SplitBranch = Branch[SplitSolution]


class SplitSearch:
    """The plans of a graph that have micro-batches.

    Args:
        graph: The graph of the whole batch.
        request: What to plan for.
        limit: The highest peak that fits.
        progress: Is called now and then.
    """

    def __init__(
        self, graph: fx.GraphModule, request: Request, limit: int, progress: Callable[[], object]
    ) -> None:
        self.graph, self.request, self.limit, self.progress = graph, request, limit, progress
        self.meshes = mesh_shapes(request.mesh, request.devices, request.cluster, request.pins)
        self.rows = next((spec_of(x).shape[dim] for x, dim in batch_inputs(graph).items()), 0)
        self.is_local = request.batch == "local"
        self.timing: Timing | None = None
        # By the whole batch's shardings: bytes that stay however it is split, and those that don't.
        self._estimates = 0, 0
        # The ILP gives every weight that needs a gradient its state, even if this call trains none.
        needy = {name for name, p in graph.named_parameters() if p.requires_grad}
        self._sure_share = SURE_SHARE if needy == weights_to_train(graph) else 0.0
        self._end_shardings = cache(self._solve_ends)
        self._body_shardings = cache(self._solve_body)

    @cached_property
    def lowering(self) -> SplitLowering:
        request = self.request
        found = SplitLowering(self.graph, request.cluster, request.batch, request.devices)
        refuse_ragged(found.fixed_lengths, request.ragged)
        return found

    def demanded(self) -> list[SplitBranch]:
        """The plans for a given number of micro-batches, or for `strategy="pipeline"`.

        Raises:
            UnsplittableError: If there are none.
        """
        request, count = self.request, self.request.micro_batches
        _ = self.lowering
        if count != "auto" and count > self._most_parts(
            1 if request.strategy != PIPELINE else None
        ):
            whose = "each rank's batch" if self.is_local else "the batch"
            raise UnsplittableError(f"{whose} has only {self._most_parts(1)} row(s)")
        found = list(self._pipelines(1.0 if request.strategy == PIPELINE else PIPELINE_MARGIN))
        if request.strategy != PIPELINE:
            return [Branch(expand=partial(self._halved, [int(count)], 0.0)), *found]
        if not found:
            raise UnsplittableError(self._why_no_pipeline())
        return found

    def offered(
        self, whole: Branch[Solution], shardings: Sequence[Sharding], timing: Timing
    ) -> Iterator[SplitBranch]:
        """The plans that `"auto"` weighs against those of the whole batch."""
        request, self.timing = self.request, timing
        if request.solver not in SPLITTING_SOLVERS or self.rows < 2:
            return
        fixed, kept = zip(*map(memory_parts, shardings), strict=True)
        self._estimates = int(self._sure_share * min(fixed)), min(kept)

        def smaller(counts: list[int], margin: float) -> Iterator[SplitBranch]:
            ideal = fastest_leaf(whole, math.inf)
            assert ideal
            first = next(
                (i for i, n in enumerate(counts) if self._least_bytes(n) <= self.limit), -1
            )
            least = margin * ideal.seconds
            expand = partial(self._if_exact, partial(self._halved, counts[first:], least))
            yield Branch(least, self._estimates[0], expand)

        usual, few = self._counts(
            1, request.devices, min(request.devices, request.cluster.devices_per_node)
        )
        for counts, margin in ((usual, 1.0), (few, FEW_ROWS_MARGIN)):
            if counts:
                least = margin * self._computing_seconds
                yield Branch(least, self._estimates[0], partial(smaller, counts, margin))
        yield from self._pipelines(PIPELINE_MARGIN)

    def _if_exact(self, expand: Callable[[], Iterator[SplitBranch]]) -> Iterator[SplitBranch]:
        """One rank draws the model's own random numbers, which micro-batches wouldn't."""
        try:
            split = self.lowering.split
        except UnsplittableError:
            return
        if not split.draws or self.request.devices > 1 or self.request.micro_batches != "auto":
            yield from expand()

    def _most_parts(self, stages: int | None) -> int:
        stages = stages or max(mesh[0] for mesh in self.meshes)
        return self.rows // self.request.devices * stages if self.is_local else self.rows

    def _counts(self, stages: int, ranks: int, sharers: int) -> tuple[list[int], list[int]]:
        """Those that give each of `ranks` a row, and those that give one to `sharers` of them."""
        # A pipeline's micro-batches are for its bubble too.
        fixed, kept = self._estimates if stages == 1 else (0, 0)
        halved = partial(halvings, fixed_bytes=fixed, kept_bytes=kept)
        if self.is_local:
            counts = [1, *halved(self.rows // self.request.devices)]
            return [stages * count for count in counts if stages * count > 1], []
        usual = halved(math.ceil(self.rows / ranks))
        few = halved(math.ceil(self.rows * sharers / ranks))
        return usual, [count for count in few if count > max(usual, default=1)]

    def _least_bytes(self, count: int) -> int:
        fixed, kept = self._estimates
        return fixed + int(LEAST_KEPT_SHARE * kept / count)

    @cached_property
    def _computing_seconds(self) -> float:
        """A device's even share of the whole batch's ops."""
        device = self.request.cluster.device
        seconds = described_seconds(self.graph, device, heavy_only=self.request.compile)
        ratio = self.timing.least_ratio if self.timing else 0.0 if self.request.measure else 1.0
        return ratio * seconds / self.request.devices

    def _solve_body(self, count: int) -> list[Sharding]:
        request = replace(self.request, strategy=self.request.sharding_strategy)
        found = shardings_for(self.lowering.body_graph(count, 1), request)
        return list(itertools.chain(*found.values()))

    def _halved(self, counts: Sequence[int], least: float) -> Iterator[SplitBranch]:
        branches = self._sharded(counts[0], self._body_shardings(counts[0]), None)
        yield from (branch.at_least(least) for branch in branches)
        if counts[1:]:
            yield Branch(least, expand=partial(self._after, branches, counts, least))

    def _after(
        self, branches: list[SplitBranch], counts: Sequence[int], least: float
    ) -> Iterator[SplitBranch]:
        """Later counts are no faster than the ideal of the first, which has these `branches`."""
        ideal = fastest_leaf(Branch(expand=branches.copy), math.inf)
        least = max(least, ideal.seconds if ideal else 0.0)
        yield Branch(least, expand=partial(self._halved, counts[1:], least))

    def _pipelines(self, margin: float) -> Iterator[SplitBranch]:
        request, given = self.request, self.request.micro_batches
        if request.strategy not in ("auto", PIPELINE):
            return
        sizes = (
            p.numel() * (2 if request.precision else p.element_size())
            for p in self.graph.parameters()
        )
        share = sum(sizes) // request.devices
        for mesh in self.meshes:
            stages, ranks = mesh[0], request.devices // mesh[0]
            if stages == 1 or self._pinned(mesh) is None:
                continue
            usual, few = self._counts(stages, ranks, ranks)
            counts = [count for count in (*usual, *few) if count >= stages] or [*usual, *few][-1:]
            # Beyond these the bubble is small, and only memory is saved.
            useful = (
                max([0, *halvings(self.rows, *self._estimates)])
                if any(self._estimates)
                else math.inf
            )
            counts = [n for n in counts if n <= max(useful, AMPLE_PER_STAGE * stages)]
            if given != "auto":
                is_possible = given <= self._most_parts(stages) and not (
                    self.is_local and given % stages
                )
                counts = [given] if is_possible else []
            elif not counts and request.strategy == PIPELINE:
                counts = [1]
            fetching = request.cluster.least_seconds("all_to_all", share, mesh, 0)
            for count in counts:
                extra = FEW_ROWS_MARGIN if count in few and margin > 1 else 1.0
                seconds = self._computing_seconds * (count + stages - 1) / count + fetching
                nbytes = self._estimates[0] if count == counts[-1] else self._least_bytes(count)
                expand = partial(self._if_exact, partial(self._pipeline, mesh, count))
                yield Branch(ROUNDING * margin * extra * seconds, nbytes + share, expand)

    def _pinned(self, mesh: Mesh) -> dict[str, Layout] | None:
        """The user's layouts; `None` if one cuts a dimension both across and within stages."""
        shapes = {name: tuple(p.shape) for name, p in self.graph.named_parameters()}
        pinned = resolve_pins(self.request.pins, shapes, mesh)
        return None if any(x[0] is not R and x[0] in x[1:] for x in pinned.values()) else pinned

    def _why_no_pipeline(self) -> str:
        if all(mesh[0] == 1 for mesh in self.meshes):
            return "its stages lie along the first mesh axis, which has one rank"
        if all(self._pinned(mesh) is None for mesh in self.meshes):
            return "a pin splits one dimension along the first mesh axis and along another"
        return "with batch='local', micro_batches must be a multiple of the number of stages"

    def _pipeline(self, mesh: Mesh, count: int) -> Iterator[SplitBranch]:
        inner, graph = (1, *mesh[1:]), self.lowering.body_graph(count, mesh[0])
        pins = {name: format_layout((R, *x[1:])) for name, x in (self._pinned(mesh) or {}).items()}
        request = replace(self.request, mesh=inner, pins=pins, strategy="auto")
        if math.prod(inner) == 1:
            search = ShardingSearch(
                graph, inner, request.cluster, batch=request.batch, optimizer=None
            )
            shardings = [search.solve(Goal(), "data", request.time_limit)]
        else:
            shardings = list(itertools.chain(*shardings_for(graph, request).values()))
        yield from self._sharded(count, shardings, mesh)

    def _sharded(
        self, count: int, shardings: Sequence[Sharding], pipeline: Mesh | None
    ) -> list[SplitBranch]:
        """`pipeline` is the whole mesh, if the shardings are those of its stages."""
        stages = pipeline[0] if pipeline else 1
        if self.timing is None:
            first = min(shardings, key=lambda sharding: sharding.seconds)
            lower = partial(self.lowering.lowered, count, pipeline or first.mesh, first)
            self.timing = Timing(self.request, partial(lower, lambda graph, measure: graph))
        turns = ROUNDING * min(1.0, self.timing.least_ratio) * (count + stages - 1) / stages
        return [
            Branch(
                turns * least_turn_seconds(x),
                0 if pipeline else int(self._sure_share * memory_parts(x)[0]),
                partial(self._lowered, count, x, pipeline or x.mesh),
            )
            for x in shardings
        ]

    def _lowered(self, count: int, sharding: Sharding, mesh: Mesh) -> Iterator[SplitBranch]:
        lowering, timing, is_pipeline = self.lowering, self.timing, mesh != sharding.mesh
        assert timing
        self.progress()
        local = lowering.lowered(count, mesh, sharding, timing.annotate)
        stored = lowering.stored(mesh, sharding, self._pinned(mesh) or {} if is_pipeline else {})
        can_gather_again = gathers_weights(local) and not is_pipeline
        turns = ROUNDING * count * timing.least_seconds(local)

        def held(local: fx.GraphModule, holds: bool) -> Iterator[SplitBranch]:
            cutter = lowering.cutter(local, is_pipeline, holds)
            options: Sequence[Sequence[int]] = [()]
            if is_pipeline:
                options = cutter.balanced_cuts(mesh, count, self.request.cluster, MEMORY_PRICES)
            for cuts in options:
                yield Branch(expand=partial(self._cut, count, cutter, cuts, mesh, stored, holds))

        def gathering_again() -> Iterator[SplitBranch]:
            return held(lowering.lowered(count, mesh, sharding, timing.annotate), False)

        yield from held(local, True)
        if can_gather_again:
            yield Branch(turns, expand=gathering_again)

    def _solve_ends(self, mesh: Mesh, pins: tuple[tuple[str, str], ...]) -> list[Sharding | None]:
        request, split = self.request, self.lowering.split
        options = {"batch": request.batch, "pins": dict(pins), "ragged": request.ragged}
        return [
            part
            and ShardingSearch(part.graph, mesh, request.cluster, optimizer=None, **options).solve(  # type: ignore[arg-type]
                Goal(), "auto", request.time_limit
            )
            for part in (split.head, split.tail)
        ]

    def _cut(
        self,
        count: int,
        cutter: StageCutter,
        cuts: Sequence[int],
        mesh: Mesh,
        stored: Mapping[str, Layout],
        holds: bool,
    ) -> Iterator[SplitBranch]:
        request, split, timing = self.request, self.lowering.split, self.timing
        assert timing
        body = RankBody(split, count, cutter.graph, cutter.stages(cuts), mesh, stored)
        parts = (part.graph.graph for part in (split.head, split.tail) if part)
        read = {str(node.target) for graph in parts for node in graph.find_nodes(op="get_attr")}
        pins = tuple((name, format_layout(x)) for name, x in stored.items() if name in read)
        shardings = self._end_shardings(mesh, pins)
        options = request.optimizer, request.accumulate, request.measure
        ends, trained = self.lowering.ends(body, shardings, timing.annotate, options)
        costs = StepCosts(body, ends, request.cluster)
        names = [cutter.carried[cut].name for cut in cuts]
        bare = SplitSolution(costs, shardings, holds, names, trained)
        least = [timing.least_seconds(stage.part.graph) for stage in body.stages]
        shares = [forward_share(stage.part.graph) for stage in body.stages]
        times = [(x * share, x * (1 - share)) for x, share in zip(least, shares, strict=True)]
        nbytes = max(stage.peak_bytes(0) for stage in costs.stages)
        yield self.scheduled(bare, ROUNDING * costs.seconds(times), nbytes)

    def scheduled(self, bare: SplitSolution, seconds: float = 0.0, nbytes: int = 0) -> SplitBranch:
        """The plans that complete one without schedules, with these bounds."""
        options = replace(self._options, optimizer=None, accumulate=True)
        if bare.body.is_pipeline:
            return Branch(
                seconds, nbytes, partial(self._scheduled_stages, bare, options, self.limit)
            )
        return Branch(seconds, nbytes, partial(self._scheduled, bare, options))

    @property
    def _options(self) -> ScheduleOptions:
        assert self.timing
        return schedule_options(self.graph, self.request, self.timing)

    def _schedules(
        self, costs: StageCosts, graph: fx.GraphModule, options: ScheduleOptions
    ) -> list[Branch[Solution]]:
        """Those of one stage, by the time of one micro-batch and the peak of the whole step."""
        request, timing = self.request, self.timing
        assert timing
        options = replace(options, host_budget=options.host_budget // costs.in_flight)
        forms = Forms(
            timing.annotate(graph, measure=False), timing.annotate, request.compile, request.measure
        )
        branches = forms.branches(options, self._finisher(sharding_of(graph)))
        return [_with_step_peak(branch, partial(self._peak_bytes, costs)) for branch in branches]

    def _finisher(self, sharding: Sharding) -> Bucketing:
        return Bucketing(sharding, self.progress)

    def _peak_bytes(self, costs: StageCosts, one: int, waiting: int) -> int:
        return costs.peak_bytes(one, waiting)

    def _scheduled(self, bare: SplitSolution, options: ScheduleOptions) -> Iterator[SplitBranch]:
        step, graph = bare.costs, bare.body.graph
        branches = self._schedules(costs := step.stages[0], graph, options)
        each = costs.sums.seconds + step.ends.repeats_forward * ROUNDING * forward_seconds(graph)
        beside = step.seconds([(0.0, 0.0)])

        def seconds(one: float) -> float:
            return beside + bare.body.count * (one + each)

        for branch in branches:
            yield mapped(branch, seconds, int, lambda found: replace(bare, stages=[found]))

    def _scheduled_stages(
        self, bare: SplitSolution, options: ScheduleOptions, limit: int
    ) -> Iterator[SplitBranch]:
        pairs = zip(bare.costs.stages, bare.body.stages, strict=True)
        roots = [
            Branch(expand=partial(self._schedules, x, stage.part.graph, options))
            for x, stage in pairs
        ]

        def complete(leaves: Sequence[tuple[Solution, int]]) -> SplitBranch:
            found = replace(bare, stages=[solution for solution, _ in leaves])
            return Branch(found.seconds, max(nbytes for _, nbytes in leaves), plan=found)

        def smallest() -> Iterator[SplitBranch]:
            yield complete([smallest_plan(root, self.request.measure) for root in roots])

        leaves = []
        for root in roots:
            if (leaf := fastest_leaf(root, limit)) is None or leaf.plan is None:
                yield Branch(nbytes=limit + 1, expand=smallest)
                return
            leaves.append((leaf.plan, leaf.nbytes))
        yield complete(leaves)


def forward_share(graph: fx.GraphModule) -> float:
    """Forward's share of an annotated graph's time."""
    return min(1.0, forward_seconds(graph) / (computing_seconds(graph) or 1))


def _with_step_peak(branch: Branch[Solution], peak: Callable[[int, int], int]) -> Branch[Solution]:
    """Only a complete schedule tells what each micro-batch in flight holds."""
    found = branch.plan
    waiting = 0 if found is None else waiting_bytes(found.schedule)
    return replace(
        branch,
        nbytes=peak(branch.nbytes, waiting),
        expand=lambda: (_with_step_peak(child, peak) for child in branch.children),
    )
