"""From a function of pytrees to a compiled call on flat lists of tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from funcgan._compiler import cuda_graphs, inductor, passes, trace
from funcgan._packing import Layout, Packed, pack, unpack


def _split(layouts: Sequence[Layout], sizes: Sequence[int], flat: Sequence[Tensor]) -> list[Packed]:
    remaining = iter(flat)
    return [
        (layout, [next(remaining) for _ in range(size)]) for layout, size in zip(layouts, sizes, strict=True)
    ]


def _getter(indices: Sequence[int]) -> Callable[[list[Tensor]], list[Tensor]]:
    if len(indices) < 2:
        return lambda values: [values[index] for index in indices]
    get = operator.itemgetter(*indices)
    return lambda values: list(get(values))


def _trim(module: fx.GraphModule) -> tuple[list[int], list[int]]:
    """Drops unused inputs, and outputs that repeat an input or another output.

    Gives the inputs that remain, and each old output's place among all the old inputs, then the new outputs.
    """
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    places = {node: index for index, node in enumerate(placeholders)}
    output = graph.output_node()
    results: Any = output.args[0]
    sources = [places.setdefault(node, len(places)) for node in results]
    with graph.inserting_before(output):
        # Passes may have changed layouts, and the next call takes contiguous tensors on trust.
        contiguous: Any = {"memory_format": torch.contiguous_format}
        computed = list(places)[len(placeholders) :]
        output.args = (
            [graph.call_function(torch.ops.aten.clone.default, (node,), contiguous) for node in computed],
        )
    graph.eliminate_dead_code()
    used = [index for index, node in enumerate(placeholders) if node.users]
    for node in placeholders:
        if not node.users:
            graph.erase_node(node)
    module.recompile()
    return used, sources


def _vectorize(
    module: fx.GraphModule, inputs: Sequence[Tensor], axes: Sequence[int | None]
) -> fx.GraphModule:
    """`vmap` of the traced graph, which holds plain ATen ops whatever the modules did."""
    placeholders = module.graph.find_nodes(op="placeholder")
    results: Any = module.graph.output_node().args[0]

    def mapped(*flat: Tensor) -> list[Tensor]:
        outputs = torch.func.vmap(module, in_dims=tuple(axes))(*flat)
        unchanged = {
            node: x for node, x, axis in zip(placeholders, flat, axes, strict=True) if axis is not None
        }
        return [unchanged.get(node, output) for node, output in zip(results, outputs, strict=True)]

    return trace.record(mapped, inputs)


def build(
    function: Callable[..., Any],
    arguments: Sequence[Packed],
    mapped: Sequence[bool],
    announce: Callable[[], None],
) -> Callable[..., list[Packed]]:
    """Compiles `function` for arguments laid out as these. It returns a tuple of pytrees."""
    inputs = [tensor for _, tensors in arguments for tensor in tensors]
    axes = [
        0 if flag else None for flag, (_, tensors) in zip(mapped, arguments, strict=False) for _ in tensors
    ]
    members = inputs[axes.index(0)].shape[:1] if mapped else ()
    layouts, sizes = [layout for layout, _ in arguments], [len(tensors) for _, tensors in arguments]
    result_layouts: list[Layout] = []
    result_sizes: list[int] = []

    def flat_function(*flat: Tensor) -> list[Tensor]:
        outputs = []
        for result in function(*map(unpack, _split(layouts, sizes, flat))):
            layout, tensors = pack(result)
            if mapped:
                layout = pack(unpack((layout, [t.expand(*members, *t.shape) for t in tensors])))[0]
            result_layouts.append(layout)
            result_sizes.append(len(tensors))
            outputs += tensors
        return outputs

    solo = [x[0] if axis == 0 else x for x, axis in zip(inputs, axes, strict=True)] if mapped else inputs
    traced, constants = trace.trace(flat_function, solo)
    constants = [constant.contiguous() for constant in constants]
    inputs = [*inputs, *constants]

    def lower() -> tuple[fx.GraphModule, list[int], list[int]]:
        announce()
        module = trace.functionalize(traced, [*solo, *constants])
        passes.run(passes.GENERAL, module)
        if mapped:
            module = _vectorize(module, inputs, axes + [None] * len(constants))
            passes.run(["tidy"], module)
        passes.run(passes.for_device(inputs[0].device), module)
        return module, *_trim(module)

    kernel, used, sources = inductor.compile_graph(traced, inputs, (axes, sorted(passes.disabled)), lower)
    select = _getter(used)
    if cuda_graphs.wanted(inputs[0].device):
        kernel = cuda_graphs.replayed(kernel, select(inputs))
    remaining = iter(sources)
    collectors = [
        (layout, _getter([next(remaining) for _ in range(size)]))
        for layout, size in zip(result_layouts, result_sizes, strict=True)
    ]

    def program(*arguments: Packed) -> list[Packed]:
        values: list[Tensor] = []
        for _, tensors in arguments:
            values += tensors
        values += constants
        values += kernel(select(values))
        return [(layout, collect(values)) for layout, collect in collectors]

    return program
