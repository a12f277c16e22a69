"""Runs 2-D convolutions channels-last, which spares oneDNN a change of layout on each side of each call.

Biases move out to where Inductor fuses them, and each gradient becomes a call of its own, so that one
which nothing needs is dropped.
"""

import functools
import operator
from typing import Any

import torch
from torch import fx

from funcgan._compiler.passes.editing import aten, call, is_call, item, rewrite, value, with_bias


def run(module: fx.GraphModule) -> None:
    @functools.cache
    def last(node: fx.Node) -> fx.Node:
        return call(aten.clone.default, node, memory_format=torch.channels_last)

    def blank(like: fx.Node, beside: fx.Node) -> fx.Node:
        """For an operand of which the kernel reads only the shape: the real one can be freed early."""
        fake = value(like)
        options = {"dtype": fake.dtype, "device": fake.device, "memory_format": torch.channels_last}
        node = beside.graph.call_function(aten.empty.memory_format, (list(fake.shape),), options)
        node.meta["val"] = fake
        return node

    def rule(node: Any) -> fx.Node | None:
        if is_call(node, aten.convolution.default) and value(node).ndim == 4:
            inputs, weight, bias, *settings = node.args
            result = call(aten.convolution.default, last(inputs), last(weight), None, *settings)
            return with_bias(result, bias)
        if is_call(node, operator.getitem) and is_call(node.args[0], aten.convolution_backward.default):
            gradient, inputs, weight, _, *settings, _ = node.args[0].args
            index = node.args[1]
            if value(gradient).ndim != 4:
                return None
            if index == 2:
                return call(aten.sum.dim_IntList, last(gradient), [0, 2, 3])
            operands = (
                (blank(inputs, node), last(weight)) if index == 0 else (last(inputs), blank(weight, node))
            )
            wanted = [index == 0, index == 1, False]
            return item(
                call(aten.convolution_backward.default, last(gradient), *operands, None, *settings, wanted),
                index,
            )
        return None

    rewrite(module, rule)
