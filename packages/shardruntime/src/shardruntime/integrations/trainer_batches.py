"""Finds the largest batch that a trainer's data loader can give."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

# A longer example that is missed only costs another plan, when its batch comes.
MOST_EXAMPLES, MOST_STREAMED = 10_000, 1_000
# If this many have one size, as images do, so will the others.
ALIKE = 64


def largest_batch(loader: DataLoader[Any], rows: int, large: Iterable[Any] = ()) -> Any:
    """A collated batch of the longest examples. It has a padded row if any batch may.

    The collator is a copy where it can be, as it may count or draw. That shares what is `large`.
    """
    collate = loader.collate_fn
    with suppress(TypeError):
        collate = deepcopy(collate, {id(each): each for each in large})
    rows = getattr(loader.batch_sampler, "batch_size", None) or loader.batch_size or rows
    examples, sizes = _measured(loader.dataset)
    if not len(sizes):
        raise ValueError("The trainer's dataset is empty.")
    by_total = np.argsort(-sizes.sum(axis=1), kind="stable")
    # A collator pads each field to its longest, or else joins the examples.
    chosen = list(dict.fromkeys([*sizes.argmax(axis=0), *by_total[:rows]]))
    chosen = np.resize(chosen, rows).tolist()
    full, padded = (
        collate([deepcopy(examples(index)) for index in indices])
        for indices in (chosen, [*chosen[:-1], int(by_total[-1])])
    )
    return padded if batch_bytes(padded) >= batch_bytes(full) else full


def batch_bytes(batch: Any) -> int:
    """What the tensors in a batch take."""
    if isinstance(batch, Mapping | list | tuple):
        return sum(map(batch_bytes, batch.values() if isinstance(batch, Mapping) else batch))
    return batch.nbytes if isinstance(batch, Tensor) else 0


def _measured(dataset: Any) -> tuple[Any, np.ndarray]:
    """A function from a number to an example, and for each example the size of each field."""
    if isinstance(dataset, IterableDataset):
        try:
            first = list(islice(deepcopy(dataset), MOST_STREAMED))
        except TypeError as error:
            raise ValueError(
                "The trainer's dataset can't be copied, and looking at it might use it up. Pass "
                "the largest batch as kwargs=."
            ) from error
        return first.__getitem__, _table(first)
    if (lengths := _column_lengths(dataset)) is not None:
        return dataset.__getitem__, lengths
    count = min(len(dataset), MOST_EXAMPLES)
    # Shuffled, so that the first few stand for all.
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))[
        :count
    ].tolist()
    sizes = _table(dataset[index] for index in order[:ALIKE])
    if (sizes != sizes[:1]).any():
        sizes = _table(dataset[index] for index in order)
    return lambda number: dataset[order[number]], sizes


def _column_lengths(dataset: Any) -> np.ndarray | None:
    """For one of the `datasets` library: Arrow has the lengths of all its lists at hand."""
    form = getattr(dataset, "format", None)
    if not isinstance(form, dict) or form.get("type") == "custom" or not len(dataset):
        return None
    import pyarrow
    import pyarrow.compute as arrow

    lists = pyarrow.ListType | pyarrow.LargeListType
    fields = (field for field in dataset.data.schema if field.name in form["columns"])
    names = [field.name for field in fields if isinstance(field.type, lists)]
    if not names:
        return None
    parts = [
        np.stack([arrow.list_value_length(part[n]).fill_null(0).to_numpy() for n in names], axis=1)
        for part in dataset.with_format("arrow", columns=names).iter(MOST_EXAMPLES)
    ]
    return np.concatenate(parts).astype(np.int64)


def _table(examples: Iterable[Any]) -> np.ndarray:
    rows = [_field_sizes(example) for example in examples]
    names = dict.fromkeys(name for row in rows for name in row)
    return np.array([[row.get(name, 0) for name in names] for row in rows], dtype=np.int64)


def _field_sizes(example: Any) -> dict[Any, int]:
    if isinstance(example, Mapping):
        return {name: _size(value) for name, value in example.items()}
    return dict(enumerate(map(_size, example if isinstance(example, tuple) else [example])))


def _size(value: Any) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return int(np.prod(value.shape))
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return sum(map(_size, value))
    return len(value) if isinstance(value, list | tuple | str | bytes) else 1


def datasets_of(trainer: object) -> list[Any]:
    """A trainer's datasets, which are too large to walk through."""
    return [value for name, value in vars(trainer).items() if name.endswith("dataset")]
