"""Sends fp32 matrix products to the kernel in `matmul.h`, and outer products to Inductor's own loops."""

import math
from typing import Any

import torch
from torch import fx

from funcgan._compiler.cpu import kernels, matmul
from funcgan._compiler.passes.editing import aten, call, is_call, rewrite, value

# With AVX2, MKL gets the products whose right operand has more elements than this, and so outgrows the cache.
_LARGEST = 1 << 20 if kernels.INSTRUCTIONS == "AVX2" else math.inf


def _rule(node: Any) -> fx.Node | None:
    if not is_call(node, aten.mm.default, aten.bmm.default, aten.addmm.default) or node.kwargs:
        return None
    *bias, left, right = node.args
    if value(node).dtype != torch.float32 or not value(left).numel() or not value(right).numel():
        return None
    depth, columns = value(right).shape[-2:]
    if depth > 1 and depth * columns > _LARGEST:
        return None
    result = call(aten.mul.Tensor if depth == 1 else matmul.OP, left, right)
    return call(aten.add.Tensor, result, *bias) if bias else result


def run(module: fx.GraphModule) -> None:
    if kernels.INSTRUCTIONS:
        rewrite(module, _rule)
