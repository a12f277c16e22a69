"""Emits direct calls of the C++ kernels in this folder from a compiled step."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

_CAPABILITY = torch.backends.cpu.get_cpu_capability()
INSTRUCTIONS = _CAPABILITY if sys.platform == "linux" and _CAPABILITY in ("AVX2", "AVX512") else None


def _source() -> str:
    headers = [Path(__file__).with_name(f"{name}.h") for name in ("vectors", "matmul", "convolution")]
    return "\n".join(header.read_text() for header in headers)


def pointer(node: Any) -> str:
    from torch._inductor import ir  # Slow to import, and not needed for a cached graph.

    # A view's offset counts from the start of its buffer's own data.
    offset = node.get_layout().offset if isinstance(node, ir.ReinterpretView) else 0
    return f"(float*){node.get_name()}.data_ptr() + {offset}"


def braces(*values: Any) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def call(op: Any, inputs: Sequence[Any], layout: Any, arguments: Callable[..., Sequence[Any]]) -> Any:
    """The buffer that the kernel named as `op` fills, given `arguments(*inputs, result)`."""
    from torch._inductor import ir

    class Kernel(ir.ExternKernelOut):
        def codegen(self, wrapper: Any) -> None:
            if not vars(wrapper).get("has_funcgan_kernels"):
                wrapper.header.splice(_source())
                wrapper.has_funcgan_kernels = True
            given = ", ".join(map(str, arguments(*self.inputs, self)))
            wrapper.writeline(f"funcgan::{op.overloadpacket.__name__}({given});")

    return ir.TensorBox.create(Kernel(layout, inputs, op_overload=op))
