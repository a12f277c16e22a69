"""Teaches Inductor the op `funcgan::materialize`: the identity, computed once into a contiguous buffer."""

import functools
from typing import Any

import torch


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


_library = torch.library.Library("funcgan", "FRAGMENT")
_library.define("materialize(Tensor tensor) -> Tensor")
_library.impl("materialize", _contiguous, "CPU")
_library.impl("materialize", _contiguous, "Meta")
OP = torch.ops.funcgan.materialize.default


@functools.cache
def register_lowering() -> None:
    from torch._inductor import ir, lowering  # Slow to import, and not needed for a cached graph.
    from torch._inductor.virtualized import V

    @lowering.register_lowering(OP, type_promotion_kind=None)
    def lower(tensor: Any) -> Any:
        copy = lowering.clone(tensor)
        copy.realize()
        ir.as_storage_and_layout(copy, freeze=True, want_contiguous=True)
        V.graph.no_fuse_buffer_names.add(copy.get_name())
        return copy
