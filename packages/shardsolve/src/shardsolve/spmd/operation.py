"""What a sharding rule is given, and what it gives back."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxmeta import Dim, Size, TensorSpec
from fxmeta.graph import bind_arguments, layers, node_meta, tensor_specs
from shardsolve.spmd.layouts import quotient
from shardsolve.spmd.partition import Partition

aten = torch.ops.aten
LocalCall = tuple[Any, tuple[Any, ...], dict[str, Any]]
# One entry a dimension: a factor's name, several for a product, or None for one that stays whole.
Dims = Sequence[str | tuple[str, ...] | None]


@dataclass(frozen=True)
class Operand:
    """A tensor argument.

    Attributes:
        index: Its position among the op's tensor arguments.
        spec: Its shape and dtype at the example's sizes.
        sizes: Its symbolic shape.
        counts: Whether it is known to be `0, 1, 2, ...`, in any shape.
    """

    index: int
    spec: TensorSpec
    sizes: tuple[Dim, ...]
    counts: bool = False

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.sizes)


@dataclass(frozen=True)
class Place:
    """Where a factor lies in a tensor: in `dim`, between `outer` and `inner` elements."""

    dim: int
    outer: Dim
    inner: Dim


@dataclass(frozen=True)
class Pairing:
    """Two factors that one axis may cut together, if the op's own function exchanges the pieces.

    Attributes:
        factor: The one that the results have.
        partner: The other.
        is_partner_free: Whether that may be cut by itself too.
    """

    factor: str
    partner: str
    is_partner_free: bool


@dataclass(frozen=True, eq=False)
class Factors:
    """What a rule returns: an op described by its factors. `Operation.factors` makes one."""

    sizes: dict[str, Dim]
    inputs: tuple[dict[str, Place], ...]
    outputs: tuple[dict[str, Place], ...]
    added: tuple[int, ...] = ()
    linear: tuple[int, ...] = ()
    unread: tuple[int, ...] = ()
    joined: tuple[str, ...] = ()
    proposes: tuple[str, ...] = ()
    rewrite: Callable[[Partition], LocalCall] | None = None
    local: Callable[..., Any] | None = None
    local_for: tuple[str, ...] = ()
    finish: Callable[[Partition], LocalCall | None] | None = None
    # The results that are inputs, unchanged.
    copies: dict[int, int] = field(default_factory=dict)
    # Whether `local` takes any part of a factor, as the rows within time by batch are.
    any_part: bool = False
    # Factors that are cut only as a whole, since they have another size in another tensor.
    indivisible: tuple[str, ...] = ()
    pairing: Pairing | None = None
    # A factor that is worth cutting only where the ranks can't share this many rows evenly.
    spare: tuple[str, int] | None = None
    # A call that equals the user's code, and can be costed without values.
    stand_in: LocalCall | None = None


@dataclass(frozen=True)
class Operation:
    """One call of an op, as a rule sees it. Equal operations are analysed once.

    `op["dim"]` gives an argument by its name in the op's schema. Tensors are `Operand`s.

    Attributes:
        target: What the node calls.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        results: The symbolic shapes of its tensor results.
        specs: Those results at the example's sizes.
    """

    target: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[tuple[Dim, ...], ...]
    specs: tuple[TensorSpec, ...]
    number_types: tuple[type, ...] = field(repr=False)
    operands: tuple[Operand, ...] = field(compare=False)

    @classmethod
    def of(cls, node: fx.Node) -> tuple[Operation, list[fx.Node]]:
        """A node's operation, and the node behind each operand."""
        sources: list[fx.Node] = []
        operands: list[Operand] = []
        numbers: list[type] = []

        def frozen(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return tuple(map(frozen, value))
            if not isinstance(value, fx.Node):
                numbers.append(type(value))
                return value
            spec = node_meta(value)["spec"]
            if not isinstance(spec, TensorSpec):
                return value.target if isinstance(value.target, Size) else spec
            operands.append(Operand(len(sources), spec, spec.sizes, _counts(value)))
            sources.append(value)
            return operands[-1]

        args = frozen(node.args)
        kwargs = tuple((name, frozen(value)) for name, value in node.kwargs.items())
        specs = tuple(tensor_specs(node))
        sizes = tuple(spec.sizes for spec in specs)
        return cls(
            node.target, args, kwargs, sizes, specs, tuple(numbers), tuple(operands)
        ), sources

    @property
    def op(self) -> Any:
        """The target without capture's wrappers."""
        return layers(self.target)[-1]

    @property
    def arguments(self) -> dict[str, Any]:
        """An ATen op's arguments by name, defaults included."""
        return bind_arguments(self.op, self.args, dict(self.kwargs))

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def call(self, **changes: Any) -> LocalCall:
        """The same call with some arguments replaced."""
        names = list(self.arguments)
        args = tuple(changes.pop(name, old) for name, old in zip(names, self.args, strict=False))
        return self.target, args, dict(self.kwargs) | changes

    def factors(
        self,
        inputs: str | Sequence[Dims],
        outputs: Sequence[Dims] = (),
        *,
        sizes: Mapping[str, Dim] | None = None,
        broadcast: bool = False,
        added: Sequence[int] = (),
        linear: Sequence[int] = (),
        unread: Sequence[int] = (),
        joined: Sequence[str] = (),
        proposes: Sequence[str] | None = None,
        rewrite: Callable[[Partition], LocalCall] | None = None,
        local: Callable[..., Any] | None = None,
        local_for: Sequence[str] | None = None,
        finish: Callable[[Partition], LocalCall | None] | None = None,
    ) -> Factors:
        """Describe the op by its factors, as in `"... k, n k, n -> ... n"`.

        Any named factor may be split: each rank then runs the op on its pieces. A factor that a
        result lacks is summed over. `_` is a dimension that must stay whole, `(h d)` a product of
        factors, and `...` any leading dimensions, which broadcast. Patterns for absent optional
        tensors are ignored.

        Args:
            inputs: The text; or for each tensor argument, a list of its dimensions' factors.
            outputs: With lists, the same for each result.
            sizes: Sizes of factors that appear only in products.
            broadcast: Whether an input's dimension of size 1 broadcasts.
            added: Inputs that are added to the sum, as a bias is, and so count on one rank only.
            linear: Inputs in which the op is jointly linear, so that partial sums pass through.
            unread: Inputs whose values and shapes aren't used.
            joined: Factors that `local` or `finish` reduces, so that results aren't partial sums.
            proposes: The factors that are worth splitting for this op's own sake; all by default.
                Others are split only as the op's neighbours propose.
            rewrite: For ops with sizes among their arguments. From a `Partition`, it gives the call
                that a rank makes, as `(op, args, kwargs)`.
            local: Runs on each rank in the op's place, as `local(context, *args, **kwargs)`,
                with a `LocalContext`.
            local_for: The factors whose splitting calls for `local`; all by default.
            finish: Gives a further call on the result, as `f(context, result, *args)`.
        """
        shapes = [*(operand.sizes for operand in self.operands), *self.results]
        count = len(self.operands)
        if isinstance(inputs, str):
            inputs, outputs = _parse(inputs, shapes[:count], shapes[count:])
        # A leaf also returns its buffers. Unless the rule says otherwise, it only reads them.
        written = getattr(self.target, "written", ())
        buffers = [self.args[key].index for key in written if isinstance(key, int)]
        copies: dict[int, int] = {}
        if len(inputs) >= count and len(outputs) + len(buffers) == len(self.results):
            copies = dict(enumerate(buffers, len(outputs)))
            outputs = [*outputs, *(inputs[index] for index in buffers)]
        if len(inputs) < count or len(outputs) < len(self.results):
            raise ValueError(
                f"{self.op} has {count} tensor arguments and {len(self.results)} results, and its "
                f"rule describes {len(inputs)} and {len(outputs)}"
            )
        patterns = [*inputs[:count], *outputs[: len(self.results)]]
        known, places = _locate(patterns, shapes, count, dict(sizes or {}), broadcast)
        return Factors(
            known,
            tuple(places[:count]),
            tuple(places[count:]),
            tuple(i for i in added if i < count),
            tuple(linear),
            tuple(unread),
            tuple(joined),
            tuple(name for name in (known if proposes is None else proposes) if name in known),
            rewrite,
            local,
            tuple(known if local_for is None else local_for) if local else (),
            finish,
            copies,
        )


def _counts(node: Any) -> bool:
    while node.target in (aten.unsqueeze.default, aten.reshape.default) or (
        node.target is aten.add.Tensor and node.args[1] == 0
    ):
        node = node.args[0]
    return node.target is aten.arange.default


def _parse(text: str, inputs: list[Any], outputs: list[Any]) -> tuple[list[Dims], list[Dims]]:
    if text.count("->") != 1:
        raise ValueError(f"a rule's pattern needs one '->': {text!r}")

    def dims(pattern: str, shape: Sequence[Dim]) -> Dims:
        words = re.findall(r"\([^)]*\)|\S+", pattern)
        result: list[Any] = []
        for word in words:
            if word == "...":
                result += [f".{i}" for i in reversed(range(len(shape) - len(words) + 1))]
            else:
                result.append(tuple(word[1:-1].split()) if word[0] == "(" else word)
        return result

    left, right = (side.split(",") for side in text.split("->"))
    return list(map(dims, left, inputs)), list(map(dims, right, outputs))


def _locate(
    patterns: list[Dims], shapes: list[Any], count: int, sizes: dict[str, Dim], broadcast: bool
) -> tuple[dict[str, Dim], list[dict[str, Place]]]:
    """The size of each factor that can be split, and its place in each tensor."""
    entries = []
    for tensor, (pattern, shape) in enumerate(zip(patterns, shapes, strict=True)):
        if len(pattern) != len(shape):
            raise ValueError(f"the pattern {list(pattern)} doesn't fit a tensor of shape {shape}")
        for dim, (names, size) in enumerate(zip(pattern, shape, strict=True)):
            names = (names,) if isinstance(names, str) else names
            stretches = names and size == 1 and tensor < count and (broadcast or names[0][0] == ".")
            if names and names != ("_",) and not stretches:
                entries.append((tensor, dim, names, size))
    for _, _, names, size in sorted(entries, key=lambda entry: len(entry[2])):
        unknown = [name for name in names if name not in sizes]
        if len(unknown) > 1:
            raise ValueError(f"give all but one of the sizes of {names} in sizes=")
        if unknown:
            sizes[unknown[0]] = (
                quotient(size, math.prod([sizes[n] for n in names if n in sizes])) or 0
            )

    places: list[dict[str, Place]] = [{} for _ in patterns]
    whole = {name for name, size in sizes.items() if name[0] == "_" or size in (0, 1)}
    for tensor, dim, names, size in entries:
        parts = [sizes[name] for name in names]
        if 0 in parts or quotient(size, math.prod(parts)) != 1:
            whole.update(names)
        for i, name in enumerate(names):
            if name in places[tensor]:  # A diagonal.
                whole.add(name)
            places[tensor][name] = Place(dim, math.prod(parts[:i]), math.prod(parts[i + 1 :]))
    used = {name for tensor_places in places for name in tensor_places} - whole
    return (
        {name: size for name, size in sizes.items() if name in used},
        [{name: place for name, place in found.items() if name in used} for found in places],
    )
