"""Checksums of tensors' values, cheap enough for every step.

A tensor's bits are read as integers and dealt into buckets in turn, and each bucket is summed. That
takes one pass on the tensor's own device. A change to one element always shows.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from fxmeta import _torch
from fxmeta.graph.specs import is_offloaded

K = TypeVar("K")
# Numbers of buckets. With a prime that doesn't divide the length, swapped rows and flipped
# signs show too. Below 256, a CPU sums several times slower.
PRIMES = (257, 263, 269, 271, 277)
# A view with gaps is copied in pieces of at most this many elements, to keep within the budget.
PIECE = 2**16
WORDS = {1: torch.uint8, 2: torch.int16}


def checksums(tensors: Mapping[K, Tensor]) -> dict[K, int]:
    """A number for each tensor, which depends on its values and their order in memory."""
    return start_checksums(tensors)()


def start_checksums(tensors: Mapping[K, Tensor]) -> Callable[[], dict[K, int]]:
    """Have the devices sum the tensors as they are now. Only the function that this gives waits."""
    names, started = list(tensors), []
    for device in {tensor.device for tensor in tensors.values() if not tensor.is_meta}:
        # Odd factors lose no change, and large ones keep two buckets' changes from cancelling.
        factors = torch.arange(1, 2 * PRIMES[-1], 2, device=device).pow_(7)
        keys, totals = [], []
        for key, tensor in tensors.items():
            for piece in _pieces(tensor.detach()) if tensor.device == device else ():
                sums = _bucket_sums(piece)
                keys.append(key)
                totals.append((sums * factors[: len(sums)]).sum())
        if keys:
            started.append((keys, _fetching(torch.stack(totals))))

    def finish() -> dict[K, int]:
        found = dict.fromkeys(names, 0)
        for keys, fetched in started:
            for key, total in zip(keys, fetched(), strict=True):
                found[key] = zlib.crc32(str(total).encode(), found[key])
        return found

    return finish


def _fetching(totals: Tensor) -> Callable[[], list[int]]:
    """Waiting for these is not waiting for the kernels that are launched after them."""
    if not totals.is_cuda:
        return totals.tolist().copy
    here = totals.to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(totals.device).record_event()

    def fetched() -> list[int]:
        arrival.synchronize()
        return here.tolist()

    return fetched


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Contiguous tensors that together hold all values."""
    if not tensor.numel():
        return
    if inner := _torch.inner_tensors(tensor):
        for part in inner:
            yield from _pieces(part)
        return
    tensor = tensor.fetched() if is_offloaded(tensor) else tensor  # type: ignore[attr-defined]
    tensor = tensor.as_subclass(Tensor).squeeze()
    if not tensor.is_contiguous():
        tensor = tensor.permute(tensor.dim_order())
    if tensor.is_contiguous() or tensor.numel() <= PIECE:
        yield tensor.contiguous().resolve_conj().resolve_neg()
    else:
        for half in tensor.chunk(2):
            yield from _pieces(half)


def _bucket_sums(piece: Tensor) -> Tensor:
    word = WORDS.get(piece.element_size(), torch.int32)
    words = piece.view(-1).view(word)
    width = next(prime for prime in PRIMES if len(words) % prime)
    rows, rest = divmod(len(words), width)
    # Sums wrap around: a wider type would make a CPU copy the whole tensor.
    sums = words[:-rest].view(rows, width).sum(0, dtype=word)
    sums[:rest].add_(words[-rest:])
    return sums
