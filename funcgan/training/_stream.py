"""`fit`'s data as one endless stream of batches on the device."""

import contextlib
from collections.abc import Generator, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from funcgan import tree
from funcgan.data import Batches, prefetch
from funcgan.data._prefetch import map_tensors
from funcgan.errors import InputError

Stream = Generator[Any, None, None]

_REFERENCE_ROWS = 2000


def sources(data: Any) -> list[Batches]:
    """The `Batches` in `data`; none if it is an iterable of the user's own."""
    leaves = tree._flatten(data)[0]
    found = [leaf for leaf in leaves if isinstance(leaf, Batches)]
    if found and len(found) < len(leaves):
        raise InputError("data mixes Batches with other things. Make every part a funcgan.data.Batches.")
    unbatched = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if not found and (
        unbatched or isinstance(data, Tensor | np.ndarray | str | Mapping) or not isinstance(data, Iterable)
    ):
        raise InputError(
            f"data must yield batches, which a {type(data).__name__} does not. Pass "
            "funcgan.data.Batches(data, batch_size), after funcgan.data.load if it is a path."
        )
    return found


def describe(data: Any) -> list[dict[str, Any]] | None:
    return [batches.describe() for batches in sources(data)] or None


def reference(data: Any, batch: Any) -> Tensor | None:
    """Real samples to draw beside generated ones."""
    real = next(iter(tree.leaves(batch)), None)
    if real is not None and real.ndim == 2 and (found := sources(data)):
        with contextlib.closing(Batches(found[0].source, _REFERENCE_ROWS).iterate()) as stream:
            return tree.leaves(next(stream))[0]
    return real


def stream(data: Any, start: int, device: torch.device, rank: int, ranks: int) -> Stream:
    streams = [part.iterate(start, device=device, rank=rank, world_size=ranks) for part in sources(data)]
    if isinstance(data, Batches):
        return streams[0]
    return _zipped(streams, tree._flatten(data)[1]) if streams else _repeated(data, device)


def _zipped(streams: list[Stream], structure: Any) -> Stream:
    try:
        for parts in zip(*streams, strict=True):
            yield tree._unflatten(structure, parts)
    finally:
        for part in streams:
            part.close()


def _repeated(data: Iterable[Any], device: torch.device) -> Stream:
    advice = "data has no batches. Give it at least one."
    while True:
        empty = True
        # Batches that are already in memory gain nothing from a thread.
        batches = (
            (map_tensors(lambda tensor: tensor.to(device), batch) for batch in data)
            if isinstance(data, list | tuple)
            else prefetch(data, device)
        )
        with contextlib.closing(batches):
            for batch in batches:
                empty = False
                yield batch
        if empty:
            raise InputError(advice)
        advice = "data ran out and cannot start again. Pass a list, a DataLoader or an endless iterator."
