"""Gives a GPU a few launches for work that is one small kernel a tensor: an optimiser's, an average's.

Inductor builds one kernel for a foreach op, with whatever elementwise work leads up to each of its operands,
and computes its results once. So a multiplication by one gathers work, with no private API.

The parts of that kernel run side by side. Inductor may put work that two operands share into one part, and
let the other read it before it is written, so operands that share any are never gathered together.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from funcgan._compiler.passes.editing import aten, call, is_costly_scalar, item, value

_FOREACH = aten._foreach_mul.Scalar  # noqa: SLF001
# What these give is in memory before any foreach kernel starts.
_NEVER_FUSED = re.compile(r"aten\.\w*(mm|convolution|sum|mean|amax|norm|softmax|attention)")


class _Group(NamedTuple):
    nodes: list[fx.Node]
    work: set[fx.Node]  # All that could be computed inside its kernel.
    fusible: set[fx.Node]  # The part of that which is as large as the operand that it leads to.


def _size(node: fx.Node) -> int | None:
    fake = node.meta.get("val")
    return fake.numel() if isinstance(fake, Tensor) else None


def _work_of(node: fx.Node) -> set[fx.Node]:
    work, pending = set(), [node]
    while pending:
        node = pending.pop()
        is_ready = (
            node.op == "placeholder" or node.meta.get("gathered") or _NEVER_FUSED.match(str(node.target))
        )
        if node not in work and not is_ready:
            work.add(node)
            pending += node.all_input_nodes
    return work


def _independent_groups(nodes: Iterable[fx.Node]) -> list[list[fx.Node]]:
    groups: list[_Group] = []
    for node in nodes:
        work = _work_of(node)
        fusible = {other for other in work if _size(other) in (_size(node), None)}
        fitting = (
            group
            for group in groups
            if value(group.nodes[0]).dtype == value(node).dtype
            if fusible.isdisjoint(group.work) and work.isdisjoint(group.fusible)
        )
        if (group := next(fitting, None)) is None:
            groups.append(group := _Group([], set(), set()))
        group.nodes.append(node)
        group.work.update(work)
        group.fusible.update(fusible)
    return [group.nodes for group in groups]


def _gather(nodes: list[fx.Node]) -> dict[fx.Node, fx.Node]:
    """For each of `nodes`, a contiguous equal that a foreach op gives."""
    equals = {}
    for group in _independent_groups(nodes):
        dense = [call(aten.clone.default, node, memory_format=torch.contiguous_format) for node in group]
        gathered = call(_FOREACH, dense, 1)
        for index, node in enumerate(group):
            equals[node] = item(gathered, index)
            equals[node].meta["gathered"] = True
    return equals


def _hoist_scalars(graph: fx.Graph) -> None:
    """Gathers each run of costly scalars just before the first use of any of them."""
    pending: dict[fx.Node, list[fx.Node]] = {}  # With their users.
    for node in list(graph.nodes):
        if not pending.keys().isdisjoint(node.all_input_nodes):
            with graph.inserting_before(node):
                for scalar, once in _gather(list(pending)).items():
                    for user in pending[scalar]:
                        user.replace_input_with(scalar, once)
            pending = {}
        if is_costly_scalar(node) and value(node).is_floating_point():
            pending[node] = list(node.users)


def _is_elementwise(node: Any) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and value(node).dtype != torch.bool


def run(module: fx.GraphModule) -> None:
    _hoist_scalars(module.graph)
    output = module.graph.output_node()
    with module.graph.inserting_before(output):
        for node, gathered in _gather(list(filter(_is_elementwise, output.all_input_nodes))).items():
            output.replace_input_with(node, gathered)
