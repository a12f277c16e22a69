"""Sends fp32 matrix products to the kernel in `matmul.h`, and outer products to Inductor's own loops."""

from typing import Any

import torch
from torch import fx

from funcgan._compiler.lowerings import matmul
from funcgan._compiler.passes.editing import aten, call, is_call, rewrite, value


def _rule(node: Any) -> fx.Node | None:
    if not is_call(node, aten.mm.default, aten.bmm.default, aten.addmm.default) or node.kwargs:
        return None
    *bias, left, right = node.args
    if value(node).dtype != torch.float32 or not value(left).numel() or not value(right).numel():
        return None
    result = call(aten.mul.Tensor if value(left).shape[-1] == 1 else matmul.OP, left, right)
    return call(aten.add.Tensor, result, *bias) if bias else result


def run(module: fx.GraphModule) -> None:
    if matmul.AVAILABLE:
        rewrite(module, _rule)
