"""Teaches Inductor the op `funcgan::matmul`, a direct call of `matmul.h` from the compiled step.

The libraries' products cost more in dispatch than a small layer does in arithmetic, and MKL's do not use
AVX-512 on every processor that has it.
"""

import functools
import sys
from pathlib import Path
from typing import Any

import torch

AVAILABLE = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() == "AVX512"

_library = torch.library.Library("funcgan", "FRAGMENT")
_library.define("matmul(Tensor left, Tensor right) -> Tensor")
_library.impl("matmul", torch.matmul, "CPU")
_library.impl("matmul", lambda left, right: left.new_empty(*left.shape[:-1], right.shape[-1]), "Meta")
OP = torch.ops.funcgan.matmul.default


@functools.cache
def register_lowering() -> None:
    from torch._inductor import ir, lowering  # Slow to import, and not needed for a cached graph.

    class Product(ir.ExternKernelOut):
        def codegen(self, wrapper: Any) -> None:
            if not vars(wrapper).get("has_funcgan_matmul"):
                wrapper.header.splice(Path(__file__).with_suffix(".h").read_text())
                wrapper.has_funcgan_matmul = True
            inputs: Any = self.inputs
            *batches, rows, columns = self.get_size()
            sizes = [*(batches or [1]), rows, columns, inputs[0].get_size()[-1], torch.get_num_threads()]
            arguments = [*map(_operand, inputs), f"(float*){self.get_name()}.data_ptr()", *map(str, sizes)]
            wrapper.writeline(f"funcgan::matmul({', '.join(arguments)});")

    @lowering.register_lowering(OP, type_promotion_kind=None)
    def lower(left: Any, right: Any) -> Any:
        size = [*left.get_size()[:-1], right.get_size()[-1]]
        inputs = [ir.ExternKernel.realize_input(operand) for operand in (left, right)]
        for operand in inputs:
            ir.as_storage_and_layout(operand, freeze=True)
        layout = ir.FixedLayout(left.get_device(), left.get_dtype(), size)
        return ir.TensorBox.create(Product(layout, inputs, op_overload=OP))


def _operand(node: Any) -> str:
    from torch._inductor import ir

    # A view's offset counts from the start of its buffer's own data.
    offset = node.get_layout().offset if isinstance(node, ir.ReinterpretView) else 0
    strides = ", ".join(map(str, [0, *node.get_stride()][-3:]))
    return f"{{(const float*){node.get_name()}.data_ptr() + {offset}, {strides}}}"
