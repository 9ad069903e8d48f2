"""Predictions beside times that others measured on GPUs, in microseconds.

The figures are from NVIDIA's aiconfigurator-core 0.12.0 (Apache-2.0): bfloat16 products and causal
attention in forward, and nccl-tests inside one node.
"""

import itertools
import statistics

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmeta
from shardsolve import describe_cluster

# A line for each number of rows, with an entry for each weight's shape.
ROWS, WEIGHTS = (128, 1024, 16384), ((1024, 1024), (3072, 768), (4096, 4096), (16384, 4096))
PRODUCTS = {
    "a100": [
        (7.96, 10.5, 36.9, 110),
        (19.3, 27.6, 208, 522),
        (167, 327, 2210, 8870),
    ],
    "h100": [
        (4.2, 5.05, 17.2, 49.6),
        (6.16, 10.1, 43.1, 175),
        (51.1, 114, 740, 3000),
    ],
    "b200": [
        (3.22, 3.56, 9.66, 25.9),
        (4.56, 5.98, 24.4, 81.6),
        (24.5, 52.4, 345, 1500),
    ],
    "l40s": [
        (6.86, 6.6, 51.6, 219),
        (13.8, 31.6, 133, 557),
        (151, 432, 2590, 11400),
    ],
}
# 4 rows of each length, with 32 heads of 128 features and 8 heads of keys.
LENGTHS = (1024, 4096, 16384)
ATTENTION = {
    "a100": (308, 3400, 50600),
    "h100": (121, 1010, 14400),
}
RANKS, SIZES = (4, 8), (2**16, 2**24, 2**28)
COLLECTIVES = {
    ("a100", "all_gather"): [(15.4, 118, 1110), (21.1, 135, 1220)],
    ("a100", "reduce_scatter"): [(13.9, 109, 1030), (18, 123, 1150)],
    ("a100", "all_reduce"): [(17.8, 184, 1930), (28.1, 216, 2180)],
    ("a100", "all_to_all"): [(14.5, 104, 1070), (14.2, 114, 1200)],
    ("h100", "all_gather"): [(8.97, 66.2, 661), (13.1, 68.9, 729)],
    ("h100", "reduce_scatter"): [(8.17, 59.3, 678), (11.7, 69.7, 722)],
    ("h100", "all_reduce"): [(11.3, 99, 1180), (18.7, 122, 1090)],
    ("h100", "all_to_all"): [(9.57, 68.9, 702), (8.71, 75.7, 764)],
}


class Op(nn.Module):
    def __init__(self, op, **options):
        super().__init__()
        self.op, self.options = op, options

    def forward(self, *tensors):
        return self.op(*tensors, **self.options)


def forward_seconds(op, device, *shapes):
    tensors = tuple(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    graph = fxmeta.annotate(fxmeta.capture(op, tensors), device)
    return sum(node.meta["cost"].forward_seconds for node in graph.graph.nodes)


def median_error(predicted, published):
    return statistics.median(
        abs(1e6 * a / b - 1) for a, b in zip(predicted, published, strict=True)
    )


@pytest.mark.parametrize("gpu", PRODUCTS)
def test_products(gpu):
    shapes = [((m, k), (n, k)) for m in ROWS for n, k in WEIGHTS]
    predicted = [forward_seconds(Op(F.linear), gpu, *pair) for pair in shapes]
    assert median_error(predicted, itertools.chain(*PRODUCTS[gpu])) < 0.15


@pytest.mark.parametrize("gpu", ATTENTION)
def test_attention(gpu):
    op = Op(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    shapes = [[(4, heads, length, 128) for heads in (32, 8, 8)] for length in LENGTHS]
    assert median_error([forward_seconds(op, gpu, *s) for s in shapes], ATTENTION[gpu]) < 0.15


@pytest.mark.parametrize(("gpu", "kind"), COLLECTIVES)
def test_collectives(gpu, kind):
    cluster = describe_cluster(gpu)
    predicted = [cluster.seconds(kind, size, (ranks,), 0) for ranks in RANKS for size in SIZES]
    assert median_error(predicted, itertools.chain(*COLLECTIVES[gpu, kind])) < 0.15
