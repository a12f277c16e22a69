"""A pytree as a flat list of tensors plus an interned layout, which is all that a compiled call checks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcgan import tree


class Slot(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True, eq=False)
class Layout:
    """Structure, shapes, dtypes and devices. Equal layouts are one object, so `is` compares them."""

    structure: Any
    entries: tuple[Any, ...]  # A Slot for each tensor; any other leaf stands for itself.
    keys: tuple[str, ...] | None  # Set for a flat dict of tensors, which unpacks quickly.


Packed = tuple[Layout, list[Tensor]]

_LONE = tree._flatten(0)[1]
_layouts: dict[Any, Layout] = {}


def _intern(signature: Any, structure: Any, entries: tuple[Any, ...], value: Any) -> Layout:
    flat = type(value) is dict and all(isinstance(item, Tensor) for item in value.values())
    return _layouts.setdefault(signature, Layout(structure, entries, tuple(value) if flat else None))


def _plain(tensor: Tensor) -> Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).contiguous()


def pack(value: Any) -> Packed:
    if isinstance(value, Tensor):
        signature: Any = (value.shape, value.dtype, value.device)
        layout = _layouts.get(signature) or _intern(signature, _LONE, (Slot(*signature),), value)
        return layout, [_plain(value)]
    leaves, structure = tree._flatten(value)
    entries = tuple(Slot(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves)
    layout = _layouts.get((structure, entries)) or _intern((structure, entries), structure, entries, value)
    return layout, [_plain(leaf) for leaf in leaves if isinstance(leaf, Tensor)]


def unpack(packed: Packed) -> Any:
    layout, tensors = packed
    if layout.keys is not None:
        return dict(zip(layout.keys, tensors, strict=True))
    remaining = iter(tensors)
    return tree._unflatten(
        layout.structure, [next(remaining) if isinstance(entry, Slot) else entry for entry in layout.entries]
    )
