"""Keeps two costs out of the optimiser's loop over a weight, where Inductor would inline them.

One is scalar work, such as Adam's powers of beta. The other is reading a channels-last gradient, which
stops the loop from being vectorised.
"""

from typing import Any

from torch import fx

from funcgan._compiler.cpu import materialize
from funcgan._compiler.passes.editing import aten, call, convolution_gradient_of, is_call, is_costly_scalar


def _is_weight_gradient(node: Any) -> bool:
    if is_call(node, aten.add.Tensor):
        return all(map(_is_weight_gradient, node.args))
    if is_call(node, aten.transpose.int, aten.slice.Tensor, aten.reshape.default):
        return _is_weight_gradient(node.args[0])
    return (found := convolution_gradient_of(node)) is not None and found.wanted == 1


def run(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        summed = _is_weight_gradient(node) and not any(map(_is_weight_gradient, node.users))
        if summed or is_costly_scalar(node):
            users = list(node.users)
            with module.graph.inserting_after(node):
                once = call(materialize.OP, node)
            for user in users:
                user.replace_input_with(node, once)
