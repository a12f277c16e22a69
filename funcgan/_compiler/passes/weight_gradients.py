"""Gives a convolution's second derivative the native weight-gradient kernel.

Autograd writes that gradient as a dilated convolution with batch and channels swapped, which is slow and
cannot be channels-last.
"""

from typing import Any

from torch import fx

from funcgan._compiler.passes.editing import aten, call, is_call, item, rewrite, value


def _unswapped(node: Any) -> Any:
    return node.args[0] if is_call(node, aten.transpose.int) and set(node.args[1:]) == {0, 1} else None


def _rule(node: Any) -> fx.Node | None:
    if not is_call(node, aten.convolution.default):
        return None
    # Stride and dilation trade places.
    _, _, bias, dilation, padding, stride, transposed, _, groups = node.args
    inputs, gradient = map(_unswapped, node.args[:2])
    if inputs is None or gradient is None or bias is not None or transposed or groups != 1:
        return None
    channels_in, channels_out, *kernel = value(node).shape
    weight = call(aten.new_empty.default, inputs, [channels_out, channels_in, *kernel])
    settings = (stride, padding, dilation, False, [0] * len(kernel), 1)
    if aten.convolution(value(inputs), value(weight), None, *settings).shape != value(gradient).shape:
        return None
    wanted = [False, True, False]
    found = call(aten.convolution_backward.default, gradient, inputs, weight, None, *settings, wanted)
    return call(aten.transpose.int, item(found, 1), 0, 1)


def run(module: fx.GraphModule) -> None:
    rewrite(module, _rule)
