"""Gives a GPU a few launches for work that is one small kernel a tensor: an optimiser's, an average's.

Inductor builds one kernel for a foreach op, with whatever elementwise work leads up to each of its operands,
and computes its results once. So a multiplication by one gathers work, with no private API.
"""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from funcgan._compiler.passes.editing import aten, call, is_costly_scalar, item, value

_FOREACH = aten._foreach_mul.Scalar  # noqa: SLF001


def _gathered(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    gathered = call(_FOREACH, list(nodes), 1)
    return [item(gathered, index) for index in range(len(nodes))]


def _is_elementwise(node: Any) -> bool:
    fake = node.meta.get("val")
    return (
        isinstance(fake, Tensor)
        and fake.dtype != torch.bool
        and torch.Tag.pointwise in getattr(node.target, "tags", ())
    )


def _hoist_scalars(graph: fx.Graph) -> None:
    """Gathers each run of costly scalars just before the first use of any of them."""
    pending: list[fx.Node] = []
    for node in list(graph.nodes):
        if any(operand in pending for operand in node.all_input_nodes):
            users = [list(scalar.users) for scalar in pending]
            with graph.inserting_before(node):
                for scalar, once, its_users in zip(pending, _gathered(pending), users, strict=True):
                    for user in its_users:
                        user.replace_input_with(scalar, once)
            pending = []
        if is_costly_scalar(node) and value(node).is_floating_point():
            pending.append(node)


def _gather_results(graph: fx.Graph) -> None:
    output: Any = graph.output_node()
    groups = collections.defaultdict(list)
    for node in output.all_input_nodes:
        if _is_elementwise(node):
            groups[value(node).dtype].append(node)
    with graph.inserting_before(output):
        for nodes in groups.values():
            dense = [call(aten.clone.default, node, memory_format=torch.contiguous_format) for node in nodes]
            for node, gathered in zip(nodes, _gathered(dense), strict=True):
                output.replace_input_with(node, gathered)


def run(module: fx.GraphModule) -> None:
    _hoist_scalars(module.graph)
    _gather_results(module.graph)
