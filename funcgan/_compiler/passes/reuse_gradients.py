"""Derives a loss's backward pass from R1's, which went through the same critic on the same samples.

R1's backward pass starts from a 1 for each sample, and the loss's from some other number for each. As long as
every op is linear and keeps the samples apart, the second pass is the first times those numbers. A
convolution's two weight gradients then have an operand in common, and become one. This saves two passes
through the critic.
"""

import functools
import operator
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from funcgan._compiler.passes.editing import (
    alike,
    aten,
    call,
    convolution_gradient_of,
    convolution_of,
    is_call,
    reshaped,
    rewrite,
    value,
)

# These ops are linear in their first operand, and do not mix along its first axis.
_LINEAR = re.compile(
    r"aten\.(mul|div|neg|mm|reshape|expand|(threshold|leaky_relu|hardtanh|upsample_\w+|\w+_pool2d\w*"
    r"|re\w+_pad[12]d)_backward)\."
)
# Under fp16 the two passes have different scales.
_UNSCALED_DTYPES = (torch.float64, torch.float32, torch.bfloat16)


class _Scaled(NamedTuple):
    base: fx.Node  # The corresponding node in the pass that started from ones.
    factors: fx.Node | None  # One number for each sample, or None if this node is itself the base.


def _is_ones(node: Any) -> bool:
    if is_call(node, aten.expand.default, aten.reshape.default, aten._to_copy.default):
        return _is_ones(node.args[0])
    return is_call(node, aten.full.default) and node.args[1] == 1


def _times(tensor: Any, factors: fx.Node) -> fx.Node:
    return call(
        aten.mul.Tensor, tensor, reshaped(factors, [len(value(factors)), *[1] * (value(tensor).ndim - 1)])
    )


def _linear_step(node: Any) -> tuple[list[Any], Any] | None:
    """The operands in which `node` is linear, sample by sample, and all else that decides its value."""
    if (conv := convolution_of(node)) is not None:
        linear = conv.wanted == 0 or (conv.wanted is None and conv.bias is None)
        return ([conv.images], conv[1:-1]) if linear else None
    count = (
        2 if is_call(node, aten.add.Tensor, aten.sub.Tensor) else int(bool(_LINEAR.match(str(node.target))))
    )
    operands = list(node.args[:count])
    if not operands or node.kwargs or not all(isinstance(x, fx.Node) for x in operands):
        return None
    same_axes = is_call(node, aten.reshape.default) or all(
        value(x).ndim == value(node).ndim for x in operands
    )
    same_samples = all(value(x).shape[:1] == value(node).shape[:1] for x in operands)
    return (operands, (node.target, node.args[count:])) if same_axes and same_samples else None


def _rescale(module: fx.GraphModule) -> dict[fx.Node, _Scaled]:
    scaled: dict[fx.Node, _Scaled] = {}
    from_ones: dict[Any, fx.Node] = {}

    def rule(node: fx.Node) -> fx.Node | None:
        fake = node.meta.get("val")
        if not isinstance(fake, Tensor) or not fake.ndim or fake.dtype not in _UNSCALED_DTYPES:
            return None
        how: Any = None
        operands, rest = _linear_step(node) or ([], None)
        if fake.numel() == len(fake):
            factors = None if _is_ones(node) else node
        elif all(x in scaled for x in operands) and len({scaled[x].factors for x in operands}) == 1:
            factors, how = scaled[operands[0]].factors, repr(([scaled[x].base for x in operands], rest))
        else:
            return None
        key = (how, fake.shape, fake.dtype)
        base = from_ones.get(key) if factors else from_ones.setdefault(key, node)
        if base is None:
            return None
        result = _times(base, factors) if factors and how else node
        scaled[result] = _Scaled(base, factors)
        return result

    rewrite(module, rule)
    return scaled


def _terms(node: Any) -> list[Any]:
    if is_call(node, aten.add.Tensor) and not node.kwargs and all(alike(node, x) for x in node.args):
        return [term for x in node.args for term in (_terms(x) if len(x.users) == 1 else [x])]
    return [node]


def _before_cast(term: Any) -> Any:
    """Under autocast, each term of a weight's gradient is cast to the weight's dtype."""
    return term.args[0] if is_call(term, aten._to_copy.default) and len(term.users) == 1 else term


def _join_weight_gradients(scaled: dict[fx.Node, _Scaled], node: fx.Node) -> fx.Node | None:
    terms = _terms(node)
    alone = {term: convolution_of(x) for term in terms if len((x := _before_cast(term)).users) == 1}
    found = {term: conv for term, conv in alone.items() if conv and conv.wanted == 1}
    for first, one in found.items():
        base, factors = scaled.get(one.images, (None, None))
        for second, other in found.items():
            if (
                factors
                and other.images is base
                and one[3:-1] == other[3:-1]
                and alike(one.inputs, other.inputs)
            ):
                inputs = call(aten.add.Tensor, _times(one.inputs, factors), other.inputs)
                gradient = convolution_gradient_of(_before_cast(second))
                assert gradient is not None
                joined = gradient._replace(inputs=inputs).alone()
                if not alike(joined, node):
                    joined = call(aten._to_copy.default, joined, dtype=value(node).dtype)
                terms.remove(first)
                terms.remove(second)
                return functools.reduce(functools.partial(call, aten.add.Tensor), terms, joined)
    return None


def run(module: fx.GraphModule) -> None:
    scaled = _rescale(module)
    if not any(factors for _, factors in scaled.values()):
        return
    rewrite(module, functools.partial(_join_weight_gradients, scaled))
    for node in module.graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        used = {user.args[1] for user in node.users if user.target is operator.getitem}
        node.update_arg(10, [index in used for index in range(3)])
        if used == {2}:  # Some kernels would work out the weight's gradient with it.
            with module.graph.inserting_before(node):
                axes = [0, *range(2, value(node.args[0]).ndim)]
                total = call(aten.sum.dim_IntList, node.args[0], axes)
            for user in node.users:
                user.replace_all_uses_with(total)
    module.graph.eliminate_dead_code()
