"""Emits direct calls of the C++ kernels in this folder from a compiled step.

Inductor is imported where it is used, since that is slow and a cached graph does not need it.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from funcgan._base import pytrees
from funcgan._base.torch_patches import unrecorded

_CAPABILITY = torch.backends.cpu.get_cpu_capability()
INSTRUCTIONS = _CAPABILITY if sys.platform == "linux" and _CAPABILITY in ("AVX2", "AVX512") else None
WIDEST_VECTOR = 16  # In floats.
# Inductor's driver is one function that only calls kernels. Optimising a long one takes most of g++'s time.
_MANY_BUFFERS = 250
_DRIVER = (
    '__attribute__((cold, optimize("O0"))) void inductor_entry_impl(AtenTensorHandle*, AtenTensorHandle*);'
)

_library = torch.library.Library("funcgan", "FRAGMENT")


@functools.cache
def header(name: str) -> str:
    return Path(__file__).with_name(f"{name}.h").read_text()


def _blank(size: Sequence[Any]) -> Tensor:
    return torch.empty([*map(int, size)], dtype=torch.float32, device="meta")


def strides(size: Sequence[Any], *, channels_last: bool) -> list[int]:
    """Those of a dense tensor. With `channels_last`, its axis 1 is the innermost."""
    blank = _blank(size)
    if channels_last and blank.ndim > 2:
        blank = blank.new_empty(blank.movedim(1, -1).shape).movedim(-1, 1)
    return list(blank.stride())


def laid_out(operand: Any, *, channels_last: bool) -> Any:
    from torch._inductor import ir

    operand.realize()
    wanted = strides(operand.get_size(), channels_last=channels_last)
    return ir.ExternKernel.require_exact_strides(operand, wanted)


def in_any_layout(operand: Any) -> Any:
    from torch._inductor import ir

    stored = ir.ExternKernel.realize_input(operand)
    ir.as_storage_and_layout(stored, freeze=True)
    return stored


def define(schema: str, reference: Callable[..., Any], empty: Callable[..., list[Tensor]]) -> Any:
    """The op of a kernel. `empty` makes its results, and `reference` gives their values outside Inductor."""
    name = _library.define(f"{schema} -> Tensor[]")
    _library.impl(name, lambda *args: list(map(Tensor.copy_, empty(*args), reference(*args))), "CPU")
    _library.impl(name, empty, "Meta")
    return getattr(torch.ops.funcgan, name).default


def register_lowering(lower: Callable[..., Any], *ops: Any) -> None:
    """Inductor will call `lower(op, *args)` for each of these ops."""
    from torch._inductor import lowering

    for op in ops:
        lowering.register_lowering(op, type_promotion_kind=None)(functools.partial(lower, op))


def layouts_of(op: Any, args: Sequence[Any]) -> list[Any]:
    """Those of an op's fp32 results, for Inductor's `args`."""
    from torch._inductor import ir

    with unrecorded():
        blanks = (_blank(x.get_size()) if isinstance(x, ir.IRNode) else x for x in args)
        results = pytrees.leaves(op(*blanks))
    return [ir.FixedLayout(torch.device("cpu"), torch.float32, [*x.shape], x.stride()) for x in results]


def pointer(node: Any) -> str:
    from torch._inductor import ir

    # A view's offset counts from the start of its buffer's own data.
    offset = node.get_layout().offset if isinstance(node, ir.ReinterpretView) else 0
    return f"(float*){node.get_name()}.data_ptr() + {offset}"


def braces(*values: Any) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def call(
    op: Any,
    inputs: Sequence[Any],
    layouts: Sequence[Any],
    arguments: Callable[..., Sequence[Any]],
    name: str = "",
    source: str = "",
) -> list[Any]:
    """Adds a call of a C++ kernel to Inductor's graph, and returns the buffers that it fills.

    The kernel is called with `arguments(*inputs, *results)`. It is the function `name`, which by default is
    the name of `op`. Unless it is in the headers that every step has, `source` defines it.
    """
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    class ExtraResult(ir.InputsKernel):
        """A result after the first, which Inductor must not schedule as an operation of its own."""

        def should_allocate(self) -> bool:
            return True

        def get_defining_op(self) -> Any:
            return kernel

        def get_operation_name(self) -> str:
            return kernel.get_operation_name()

    class Kernel(ir.ExternKernelOut):
        def get_outputs(self) -> list[Any]:
            return [self, *further]

        def codegen(self, wrapper: Any) -> None:
            written = vars(wrapper).setdefault("funcgan_sources", set())
            driver = _DRIVER if len(V.graph.buffers) > _MANY_BUFFERS else ""
            for text in (*map(header, ("vectors", "matmul", "convolution")), driver, source):
                if text not in written:
                    wrapper.header.splice(text)
                    written.add(text)
            # Inductor allocates no result that nothing reads, but the kernel writes them all.
            unread = [x for x in self.get_outputs() if x.get_name() in V.graph.removed_buffers]
            for buffer in unread:
                V.graph.removed_buffers.remove(buffer.get_name())
                wrapper.codegen_allocation(buffer)
            given = ", ".join(map(str, arguments(*self.inputs, *self.get_outputs())))
            wrapper.writeline(f"funcgan::{name or op.overloadpacket.__name__}({given});")
            for buffer in unread:
                wrapper.codegen_free(buffer)

    further = [ExtraResult(name=None, layout=layout, inputs=[]) for layout in layouts[1:]]
    kernel = Kernel(layouts[0], inputs, op_overload=op)
    for buffer in further:
        buffer.name = V.graph.register_buffer(buffer)
    return [ir.TensorBox.create(buffer) for buffer in kernel.get_outputs()]
