"""Makes each 1-D convolution a 2-D one of height 1, so that the passes for those apply to it.

So is the elementwise work between them, or Inductor would change its layout there and back.
"""

import operator
from typing import Any

from torch import fx

from funcgan._compiler.passes.editing import (
    aten,
    call,
    is_call,
    is_elementwise,
    item,
    reshaped,
    rewrite,
    value,
)


def _raised(signal: Any) -> Any:
    if _is_lowered(signal):
        return signal.args[0]
    return call(aten.unsqueeze.default, signal, -2) if value(signal).ndim else signal


def _is_lowered(node: Any) -> bool:
    return (
        is_call(node, aten.squeeze.dim)
        and node.args[1] == 2
        and value(node).ndim == 3 < value(node.args[0]).ndim
    )


def _settings(stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any, groups: int) -> Any:
    return [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *extra], groups


def _rule(node: Any) -> fx.Node | None:
    if is_call(node, aten.convolution.default) and value(node).ndim == 3:
        inputs, weight, bias, *settings = node.args
        result = call(node.target, _raised(inputs), _raised(weight), bias, *_settings(*settings))
    elif is_call(node, operator.getitem) and is_call(node.args[0], aten.convolution_backward.default):
        gradient, inputs, weight, bias, *settings, _ = node.args[0].args
        if value(gradient).ndim != 3:
            return None
        operands, wanted = map(_raised, (gradient, inputs, weight)), [node.args[1] == i for i in range(3)]
        result = item(call(node.args[0].target, *operands, bias, *_settings(*settings), wanted), node.args[1])
        if node.args[1]:  # The optimiser's work on a weight's gradient stays as it is.
            return reshaped(result, value(node).shape)
    elif is_elementwise(node) and value(node).ndim == 3 and any(map(_is_lowered, node.all_input_nodes)):
        result = call(node.target, *fx.map_arg(node.args, _raised), **node.kwargs)
    else:
        return None
    return call(aten.squeeze.dim, result, 2)


def run(module: fx.GraphModule) -> None:
    rewrite(module, _rule)
