"""How much of a GPU's best rate a kernel reaches, by its shape.

A GPU computes a result in tiles, one on each multiprocessor at a time. Each tile pays for filling
its pipeline and storing its result, which counts as a longer inner dimension. The last tiles leave
some multiprocessors idle, which counts as more tiles. The constants are fitted to published kernel
times: see the manual's page on predictions.
"""

from __future__ import annotations

import math

import torch

from fxmeta.hardware.devices import Device

TILE, GRAIN = 128, 32
# What a tile's start and end cost, as steps of its inner loop. Tensor cores make each step short.
TENSOR_CORE_STEPS, PLAIN_STEPS, ATTENTION_STEPS = 128, 16, 400
# The share of the multiprocessors that is idle for one tile's time.
PRODUCT_TAIL, ATTENTION_TAIL = 0.15, 0.7
# Softmax costs as much as this many more features in each head.
SOFTMAX_FEATURES = 64
BACKWARD_SHARE, MASKED_SHARE, FALLBACK_SHARE = 0.8, 0.6, 0.5
# Elements a second on one multiprocessor, in a kernel that works out each one's address.
STRIDED_RATE = 2e9


def product_share(
    device: Device, dtype: torch.dtype, m: int, n: int, k: int, batch: int = 1
) -> float:
    """For `batch` products of an `m x k` and a `k x n` matrix."""
    if device.kind != "cuda" or not batch * m * n * k:
        return 1.0
    tiles = batch * _whole_grains(m) * _whole_grains(n) / TILE**2
    steps = k + (TENSOR_CORE_STEPS if dtype.itemsize <= 2 else PLAIN_STEPS)
    return batch * m * n * k / ((tiles + PRODUCT_TAIL * device.multiprocessors) * TILE**2 * steps)


def attention_share(
    device: Device, heads: int, queries: int, keys: float, width: int, *,
    backward: bool, masked: bool, fallback: bool,
) -> float:  # fmt: skip
    """For fused attention, relative to the rate of a large product.

    Args:
        device: The device.
        heads: The query heads of all rows together.
        queries: The queries of each head.
        keys: The keys that a query meets, on average.
        width: The features of a head.
        backward: Whether it is the backward kernel.
        masked: Whether it reads a dense mask.
        fallback: Whether it is the memory-efficient kernel on 16-bit numbers.
    """
    if device.kind != "cuda" or not heads * queries * keys * width:
        return 1.0
    tiles = heads * math.ceil(queries / TILE)
    share = device.attention_efficiency / device.compute_efficiency
    share *= heads * queries / TILE / (tiles + ATTENTION_TAIL * device.multiprocessors)
    share *= keys / (keys + ATTENTION_STEPS)
    share *= min(1.0, width / (width + SOFTMAX_FEATURES) * (TILE + SOFTMAX_FEATURES) / TILE)
    share *= BACKWARD_SHARE if backward else 1.0
    return share * (FALLBACK_SHARE if fallback else MASKED_SHARE if masked else 1.0)


def strided_seconds(device: Device, elements: int) -> float:
    """The least time of an elementwise kernel that broadcasts, casts or skips through memory."""
    return elements / (STRIDED_RATE * device.multiprocessors) if device.kind == "cuda" else 0.0


def _whole_grains(size: int) -> int:
    return size + -size % GRAIN
