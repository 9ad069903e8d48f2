from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxmeta
import shardsolve
from fxmeta.attention import (
    Band,
    Keys,
    Mask,
    MaskedAttention,
    TileKind,
    attend,
    checking,
    documents_in,
)
from fxmeta.attention.kernels import Kernel, _CpuFlash
from fxmeta.graph import cost_of, operator_of
from shardsolve import checking as rule_checking

MASKS = {
    "window": lambda i, j, ids: (j <= i) & (i - j < 7),
    "both ways": lambda i, j, ids: (i - j).abs() <= 5,
    "packed": lambda i, j, ids: ((j <= i) & (ids[:, :, None] == ids[:, None]))[:, None],
    "prefix": lambda i, j, ids: ((j <= i) | (ids[:, None] == 0)).unsqueeze(1),
    "blind rows": lambda i, j, ids: (~(j > i) & (ids[:, None] != 0))[:, None],
    "by the length": lambda i, j, ids: (len(j) // 3 - (i - j) > 0) & (-(i - j) < 4),
    "triangle": lambda i, j, ids: torch.ones(len(i), len(j), dtype=torch.bool).tril().triu(-9),
}
DENSE = {
    "additive": lambda i, j, ids: torch.where(i - j < 7, 0.0, -1e9).double(),
    "modulo": lambda i, j, ids: (i - j) % 3 == 0,
    "by head": lambda i, j, ids: (i - j) < torch.arange(3, 7)[:, None, None],
}


class Attention(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, query, key, value, ids):
        at = torch.arange(query.shape[2])
        mask = self.mask(at[:, None], at, ids)
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


def operands(length, rows=3, dtype=torch.float64, width=8):
    shapes = [(rows, heads, length, width) for heads in (4, 2, 2)]
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return *tensors, (torch.rand(rows, length) < 0.1).cumsum(1)


def tiled(name, args, length=16):
    graph = fxmeta.capture(Attention((MASKS | DENSE)[name]), args)
    graph = fxmeta.fuse_activations(graph, masks_from=length)
    found = [n for n in graph.graph.nodes if isinstance(operator_of(n), MaskedAttention)]
    return graph, found[0] if found else None


def outcome(function, args):
    result = function(*args)
    seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result)
    return result, *torch.autograd.grad(result, args[:3], seed)


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
@pytest.mark.parametrize("name", MASKS)
def test_tiles_equal_the_dense_mask_for_other_values_and_lengths(name, backend):
    graph, node = tiled(name, operands(45))
    assert node
    for args in (operands(45), operands(29, rows=2), operands(3)):
        wanted = outcome(Attention(MASKS[name]), args)
        with sdpa_kernel(backend):
            torch.testing.assert_close(outcome(graph, args), wanted)


@pytest.mark.parametrize("name", DENSE)
def test_a_mask_without_a_formula_stays_as_it_is(name):
    assert tiled(name, operands(45))[1] is None


@pytest.mark.parametrize(
    ("name", "mesh"),
    [("window", (4,)), ("packed", (3,)), ("blind rows", (2, 2)), ("by the length", (2,))],
)
def test_every_strategy_equals_the_unsharded_op(name, mesh, monkeypatch):
    monkeypatch.setattr(rule_checking, "fuse_experts", lambda graph: only_attention(graph))

    def only_attention(graph):
        graph = fxmeta.fuse_activations(graph, masks_from=16)
        for node in graph.graph.nodes:
            node.meta["once"] = not isinstance(operator_of(node), MaskedAttention)
        return graph

    assert shardsolve.check_rule(Attention(MASKS[name]), *operands(37), mesh=mesh) >= 3


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", ["packed", "prefix", "window"])
def test_documents_are_found_exactly_where_the_mask_is_that(name, seed):
    torch.manual_seed(seed)
    at, window = torch.arange(23), (None, 6)[seed % 2]
    ids = (torch.rand(1, 23) < 0.2).cumsum(1) % (2 if seed % 3 == 0 else 99) + seed // 4 % 2
    graph, node = tiled(name, (*operands(23, rows=1)[:3], ids))
    values = torch.fx.Interpreter(graph, garbage_collect_values=False)
    values.run(graph.meta["signature"].example, *operands(23, rows=1)[:3], ids)
    vectors = [fxmeta.attention.as_rows(values.env[x])[0] for x in node.args[3:]]
    mask = MASKS[name](at[:, None], at, ids).view(23, 23)
    is_first = torch.cat([torch.tensor([True]), ~mask.diagonal(-1)])
    number, behind = is_first.cumsum(0), at[:, None] - at
    wanted = (number[:, None] == number) & (behind >= 0) & (behind <= (window or 23))
    edges = [*at[is_first].tolist(), 23] if torch.equal(mask, wanted) else None
    assert documents_in(node.target.mask.formula, vectors, 23, window) == edges


def test_dropouts_gradient_is_for_the_mask_that_forward_drew():
    def attention(*tensors):
        torch.manual_seed(0)
        keys = Keys(range(3, 7), range(7))
        return attend(tensors[0][:, :, 3:], *tensors[1:], (), Mask(Band(ahead=0)), keys, None, 0.4)

    assert torch.autograd.gradcheck(attention, operands(7, rows=1, width=2)[:3])


def test_a_kernel_with_another_kind_of_log_sum_exp_is_refused(monkeypatch):
    kinds = TileKind.OPEN, TileKind.CAUSAL, TileKind.DENSE
    check = partial(checking.check_kernels.__wrapped__, [(kind, _CpuFlash) for kind in kinds])
    check(torch.device("cpu"), torch.bfloat16, 16, 16)

    def in_base_two(self, x):
        result, sums = Kernel.forward(self, x)
        return [result, sums * 1.4427]

    monkeypatch.setattr(_CpuFlash, "forward", in_base_two)
    with pytest.raises(RuntimeError, match="other numbers than plain arithmetic"):
        check(torch.device("cpu"), torch.float32, 16, 16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_on_a_gpu_a_window_costs_in_proportion_to_the_length(dtype):
    """With the kernel for documents in 16 bits, and in tiles otherwise."""

    def cost(length):
        with torch.device("meta"):
            args = operands(length, rows=1, dtype=dtype, width=64)
        graph, node = tiled("window", args, 8192)
        fxmeta.annotate(graph, "h100")
        return cost_of(node)

    short, long = cost(2**15), cost(2**17)
    assert long.flops == pytest.approx(4 * short.flops, rel=0.1)
    assert long.backward_peak <= 4 * short.backward_peak
    is_exact = long.forward_flops == pytest.approx(4 * 2**17 * 7 * 4 * 64, rel=0.01)
    assert is_exact == (dtype == torch.bfloat16)
