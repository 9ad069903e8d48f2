"""Runs every strategy that a rule gives, and compares it with the unsharded op.

Ranks are threads of this process, so no process group is needed. They take turns: a leaf's module
holds one rank's tensors while it runs, and there is one random generator.
"""

from __future__ import annotations

import itertools
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

import fxmeta
from fxmeta import Size
from fxmeta.graph import evaluate, node_meta, op_name, signature_of, tensors_in, write_back
from fxmeta.tracing import fuse_experts
from shardsolve.search import Site, find_sites, local_spec
from shardsolve.spmd import (
    FRAME,
    RESULT,
    SEND,
    Frame,
    Layout,
    LocalCall,
    Mesh,
    P,
    Posts,
    Slice,
    Strategy,
    Transport,
    Wait,
    check_mesh,
    communicates,
    find_rule,
    gradient_layout,
    idle_results,
    is_idle,
    list_strategies,
    op_call,
    split_axes,
    substitute,
    traffic,
)

TIMEOUT_SECONDS = 60
UNINITIALIZED = ("empty", "empty_like", "new_empty")
NOTATION = (
    "A strategy has a word for each axis. /k splits the factor k, and /.0 the last dimension of "
    "'...'. R and V run the op whole, and P runs it on partial sums. /t+e splits both t and e."
)
Coordinate = tuple[int, ...]


def check_rule(
    function: Callable[..., Any], *args: Any, mesh: Sequence[int] = (2,), leaves: Any = ()
) -> int:
    """Check the rule of each op that a function calls, in every strategy, gradients included.

    Each rank runs its part on its pieces of the arguments. Its results and gradients must be its
    pieces of the unsharded op's, or add up to them. Use `float64`, and sizes that don't divide as
    well as sizes that do. An op that draws random numbers is checked for shapes only; for a leaf or
    a custom function that gives a warning.

    Example:
        ```python
        x = torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
        weight = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
        shardsolve.check_rule(torch.nn.functional.linear, x, weight, mesh=(2, 2))
        ```

    Args:
        function: Calls the op. It may be a module.
        *args: Its arguments, on the CPU.
        mesh: The mesh's shape.
        leaves: Submodules that stay one node, beside those whose class has a rule.

    Returns:
        How many strategies that split something were checked.

    Raises:
        AssertionError: If a strategy is wrong. The message names it.
        ValueError: If an op has no rule.
    """
    shape = check_mesh(mesh)
    # A module that has a rule of its own is what is to be checked, not the ops inside it.
    is_opened = isinstance(function, nn.Module) and find_rule(function) is None
    model: Any = function if is_opened else _Calling(function)
    leaves = [leaves] if isinstance(leaves, str | type) else list(leaves)
    leaves += [type(module) for module in model.modules() if find_rule(module)]
    graph = fuse_experts(fxmeta.capture(model, args, leaves=leaves))
    sizes, tensors = signature_of(graph).bind(args, None)
    interpreter = _Values(graph, garbage_collect_values=False)
    interpreter.run(sizes, *tensors)
    checked, seen = 0, set()
    for node, site in find_sites(graph).items():
        if node_meta(node).get("once") or site.operation in seen:
            continue
        if not site.has_rule:
            raise ValueError(f"{op_name(node.target)} has no rule")
        seen.add(site.operation)
        values = [tensors_in(interpreter.env[source])[index] for source, index in site.sources]
        slices = [*site.slices, *map(Slice, _plain_factors(site))]
        options = list_strategies(site.operation, site.factors, dict.fromkeys(slices), shape, True)
        frame = Frame(sizes, shape)
        expected = _unsharded(site, values, frame)
        if expected.drew and node_meta(node).get("opaque"):
            warnings.warn(
                f"{op_name(node.target)} draws random numbers, so only its shapes are checked. "
                "To check its numbers, turn that off, as with eval().",
                stacklevel=2,
            )
        for strategy in options:
            try:
                _compare(strategy, expected, values, frame, node)
            except Exception as error:
                raise AssertionError(
                    f"{op_name(node.target)} is wrong with the strategy '{strategy}' on the mesh "
                    f"{shape}: {error}\n{NOTATION}"
                ) from error
            if strategy.part.axes():
                checked += 1
    return checked


class _Calling(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        # Look `apply` up anew: from torch 2.14, capture can't follow one that was bound earlier.
        owner = getattr(self.function, "__self__", None)
        is_apply = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
        return (getattr(owner, "apply") if is_apply else self.function)(*args)  # noqa: B009


class _Values(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        is_write = node.target is write_back
        return None if is_write else super().run_node(node)


def _plain_factors(site: Site) -> list[str]:
    return list(site.factors.sizes) if site.factors else []


def _run(
    strategy: Strategy, inputs: list[Tensor], seed: Callable[[int, Tensor], Tensor], frame: Frame
) -> tuple[list[Tensor], list[Tensor | None]]:
    """One rank's results and gradients."""
    operands = strategy.operation.operands
    pairs = zip(inputs, operands, strict=True)
    inputs = [x.detach().clone().requires_grad_(o.spec.requires_grad) for x, o in pairs]
    result = None

    def lookup(value: Any) -> Any:
        if isinstance(value, Size):
            return value(frame)
        return frame if value is FRAME else result if value is RESULT else inputs[value.index]

    for call in strategy.calls:
        target, args, kwargs = call
        if is_idle(strategy, frame) and not _sends(strategy, call, Frame(frame, frame.mesh)):
            read = [x for x, layout in zip(inputs, strategy.inputs, strict=True) if layout]
            results = idle_results(strategy, frame, read, "cpu")
            result = results[0] if len(results) == 1 else results
            continue
        keywords = {name: substitute(value, lookup) for name, value in kwargs.items()}
        result = target(*substitute(args, lookup), **keywords)
    outputs = tensors_in(result)
    if roots := [(y, seed(i, y)) for i, y in enumerate(outputs) if y.requires_grad]:
        torch.autograd.backward([y for y, _ in roots], [gradient for _, gradient in roots])
    return [y.detach() for y in outputs], [x.grad for x in inputs]


def _sends(strategy: Strategy, call: LocalCall, frame: Frame) -> bool:
    specs = (*(x.spec for x in strategy.operation.operands), strategy.operation.specs[0])
    layouts = (*strategy.inputs, strategy.outputs[0])
    inputs = [local_spec(spec, x, frame) for spec, x in zip(specs, layouts, strict=True)]
    return communicates(call[0]) and any(traffic(op_call(call, inputs, frame)))


class _Expected(NamedTuple):
    seeds: list[Any]  # The gradients given to the results.
    outputs: list[Tensor]
    gradients: list[Tensor | None]
    drew: bool


def _unsharded(site: Site, values: list[Tensor], frame: Frame) -> _Expected:
    """The op's results and gradients, with no use of its rule."""
    generator = torch.Generator().manual_seed(0)
    operation = site.operation
    seeds: list[Any] = [
        torch.randn(frame.shape(sizes, ()), generator=generator, dtype=spec.dtype)
        if spec.requires_grad
        else None
        for spec, sizes in zip(operation.specs, operation.results, strict=True)
    ]
    (plain,) = list_strategies(site.operation, None, (), frame.mesh, False)
    with torch.random.fork_rng([]):
        before = torch.get_rng_state()
        outputs, gradients = _run(plain, values, lambda i, _: seeds[i], frame)
        return _Expected(seeds, outputs, gradients, not torch.equal(before, torch.get_rng_state()))


def _compare(
    strategy: Strategy, expected: _Expected, values: list[Tensor], frame: Frame, node: fx.Node
) -> None:
    operation, mesh, (seeds, outputs, gradients, drew) = strategy.operation, frame.mesh, expected
    with torch.random.fork_rng([]):
        network = _Network(mesh)
        frames = [Frame(frame, mesh, c, _ThreadTransport(network, c)) for c in network.coordinates]

        def rank(own: Frame) -> Any:
            def seed(i: int, _: Tensor) -> Tensor:
                layout = gradient_layout(strategy.outputs[i])
                return _share(seeds[i], operation.results[i], layout, own)

            triples = zip(values, operation.operands, strategy.inputs, strict=True)
            with network.turn:
                try:
                    inputs = [_share(x, o.sizes, at, own) for x, o, at in triples]
                    return _run(strategy, inputs, seed, own)
                except BaseException:
                    network.has_failed = True
                    raise
                finally:
                    network.turn.notify_all()

        with ThreadPoolExecutor(len(frames)) as pool:
            futures = [pool.submit(rank, own) for own in frames]
    errors = [error for future in futures if (error := future.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, TimeoutError))
    ranks = [future.result() for future in futures]
    exact = not drew and op_name(node.target) not in UNINITIALIZED
    for i, (y, sizes) in enumerate(zip(outputs, operation.results, strict=True)):
        pieces = [found[0][i] for found in ranks]
        _check_pieces(f"result {i}", pieces, y, sizes, strategy.outputs[i], frames, exact)
    for i, (gradient, layout) in enumerate(zip(gradients, strategy.inputs, strict=True)):
        if gradient is not None and layout is not None:
            pieces, sizes = [found[1][i] for found in ranks], operation.operands[i].sizes
            what = f"the gradient of argument {i}"
            _check_pieces(what, pieces, gradient, sizes, gradient_layout(layout), frames, exact)


def _piece(x: Tensor, sizes: Any, layout: Layout, frame: Frame) -> Tensor:
    """A rank's piece, by indexing with a mask: on purpose, nothing like the runtime's way."""
    keep: dict[int, Tensor] = {}
    for split, axes in split_axes(layout).items():
        start, size = frame.bounds(split.factor(sizes), axes)
        places = torch.arange(x.shape[split.dim]) // evaluate(split.inner, frame)
        places %= evaluate(split.factor(sizes), frame)
        keep[split.dim] = keep.get(split.dim, True) & (places >= start) & (places < start + size)
    for dim, mask in keep.items():
        x = x.index_select(dim, mask.nonzero()[:, 0])
    return x


def _share(x: Any, sizes: Any, layout: Layout | None, frame: Frame) -> Tensor:
    """A rank's piece; of a partial sum, a term that differs from rank to rank."""
    if layout is None:  # The rule says that any piece will do.
        return x.new_empty([0] * x.ndim)  # type: ignore[no-any-return]
    x = _piece(x.detach(), sizes, layout, frame)
    for axis, placement in enumerate(layout):
        if placement is P:
            ranks, position = frame.mesh[axis], frame.coordinate[axis]
            x = x * (position + 1) / (ranks * (ranks + 1) / 2) + (position - (ranks - 1) / 2)
    return x  # type: ignore[no-any-return]


def _check_pieces(
    what: str,
    pieces: list[Any],
    whole: Tensor,
    sizes: Any,
    layout: Layout,
    frames: list[Frame],
    exact: bool,
) -> None:
    sums: dict[Coordinate, tuple[Any, Frame]] = {}
    for piece, frame in zip(pieces, frames, strict=True):
        key = tuple(0 if p is P else c for p, c in zip(layout, frame.coordinate, strict=True))
        sums[key] = (sums[key][0] + piece if key in sums else piece), frame
    for total, frame in sums.values():
        wanted = _piece(whole, sizes, layout, frame)
        if total is None or total.shape != wanted.shape:
            raise AssertionError(f"{what} should have the shape {list(wanted.shape)} on a rank")
        if exact:
            torch.testing.assert_close(total, wanted, equal_nan=True, msg=lambda m: f"{what}: {m}")


class _Network:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.coordinates = mesh, list(itertools.product(*map(range, mesh)))
        self.mail: dict[tuple[Coordinate, Coordinate], list[Tensor]] = defaultdict(list)
        self.turn, self.has_failed = threading.Condition(), False

    def take(self, sender: Coordinate, receiver: Coordinate) -> Tensor:
        """Let the other ranks run until a message has come."""
        box = self.mail[sender, receiver]
        self.turn.notify_all()
        self.turn.wait_for(lambda: box or self.has_failed, TIMEOUT_SECONDS)
        if not box:
            raise TimeoutError(f"rank {receiver} waits for rank {sender}")
        return box.pop(0)


class _ThreadTransport(Transport):
    """The collectives that rules' functions use."""

    def __init__(self, network: _Network, coordinate: Coordinate) -> None:
        self.network, self.coordinate = network, coordinate

    def all_reduce(self, tensor: Tensor, axis: int, op: str = "sum") -> Wait:
        stacked = torch.empty(self.network.mesh[axis], *tensor.shape, dtype=tensor.dtype)
        self.all_gather(stacked, tensor, axis)
        tensor.copy_(stacked.sum(0) if op == "sum" else stacked.amax(0))
        return lambda: None

    def all_gather(self, rows: Tensor, mine: Tensor, axis: int) -> Wait:
        self.send_and_receive([(i, mine) for i in range(len(rows))], list(enumerate(rows)), axis)
        return lambda: None

    def all_to_all_uneven(
        self,
        received: Tensor,
        received_rows: list[int],
        sent: Tensor,
        sent_rows: list[int],
        axis: int,
    ) -> None:
        sends, receives = sent.split(sent_rows), received.split(received_rows)
        self.send_and_receive(list(enumerate(sends)), list(enumerate(receives)), axis)

    def start_sends(self, sends: Posts, receives: Posts, axis: int, kind: str = SEND) -> Wait:
        mine = self.coordinate

        def peer(place: int) -> Coordinate:
            return *mine[:axis], place, *mine[axis + 1 :]

        for place, tensor in sends:
            self.network.mail[mine, peer(place)].append(tensor.clone())
        for place, inbox in receives:
            inbox.copy_(self.network.take(peer(place), mine).view(inbox.shape))
        return lambda: None
