"""Records a function of tensors as a flat, functional graph of ATen ops.

Tracing the whole step, backward passes included, is what lets Inductor take a double backward. It runs on
fake tensors, so anything that reads a value raises, and cannot be baked in.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch._decomp import get_decompositions
from torch._subclasses import fake_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from funcgan._modules.blame import culprit
from funcgan.errors import CompileError

aten = torch.ops.aten

# These write running statistics without declaring it, so a graph would lose the write.
_UNDECLARED_WRITES = [aten.native_batch_norm, aten.cudnn_batch_norm, aten._native_batch_norm_legit]


class _DataAssignment(TorchFunctionMode):
    """`tensor.data = value` is invisible to the tracer. Hand-written spectral norms rely on it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            if args[0].shape != args[1].shape or args[0].dtype != args[1].dtype:
                raise CompileError("an assignment to .data changes a tensor's shape or dtype")
            args[0].data.copy_(args[1].detach())
            return None
        return function(*args, **(kwargs or {}))


def record(function: Callable[..., Any], inputs: Sequence[Tensor], **options: Any) -> fx.GraphModule:
    """The graph of `function(*inputs)`. Each input gets its own placeholder, even if it is given twice."""
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    with mode:
        fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in inputs]
        return make_fx(lambda *flat: function(*flat), _allow_non_fake_inputs=True, **options)(*fakes)


def _host_random_state() -> tuple[Any, ...]:
    legacy: Any = np.random.get_state()
    return random.getstate(), legacy[1].tobytes(), legacy[2:]


def trace(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[fx.GraphModule, list[Tensor]]:
    """The graph of `function`, which may write in place, and the tensors it closes over: its last inputs."""
    before = _host_random_state()

    def run(*flat: Tensor) -> Any:
        with _DataAssignment(), torch.autocast(flat[0].device.type, enabled=False):
            return function(*flat)

    with torch.inference_mode(False):
        graph = record(run, inputs, decomposition_table=get_decompositions(_UNDECLARED_WRITES))
    if _host_random_state() != before:
        raise CompileError(
            "it draws from Python's or NumPy's random generator, and a graph would repeat that one draw; "
            "use torch.rand or ctx.key()"
        )
    return graph, _lift_constants(graph)


def _lift_constants(module: fx.GraphModule) -> list[Tensor]:
    """As inputs, closed-over tensors are read afresh on each call, as they are in eager."""
    graph = module.graph
    lifted: dict[int, tuple[fx.Node, Tensor]] = {}
    last = graph.find_nodes(op="placeholder")[-1]
    for node in graph.find_nodes(op="get_attr"):
        value = getattr(module, node.target)
        if id(value) not in lifted:
            with graph.inserting_after(last):
                last = graph.placeholder(f"constant_{len(lifted)}")
            lifted[id(value)] = (last, value.detach())
        node.replace_all_uses_with(lifted[id(value)][0])
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        node.target = aten.clone.default
    module.recompile()
    return [value for _, value in lifted.values()]


def functionalize(module: fx.GraphModule, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """The same graph with no in-place op, so that passes may move and merge its nodes."""
    result = record(torch.func.functionalize(module), inputs)
    if result.graph.find_nodes(op="call_function", target=aten.copy_.default):
        raise CompileError("it writes to its batch, or to a tensor outside the state; make that a buffer")
    return result


def explain(error: BaseException) -> str:
    """Why compiling failed, in a clause."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None:
        chain.append(cause)
    data_dependent = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
    for link in reversed(chain):  # The first cause has the frames of the submodule.
        if isinstance(link, data_dependent) or "_local_scalar_dense" in str(link):
            place = culprit(link) or "the loss"
            return f"{place} reads a tensor's value (an `if`, .item() or a boolean mask)"
        if "InvalidCxxCompiler" in type(link).__name__ or "No working C++ compiler" in str(link):
            return "no C++ compiler was found; install g++ or clang, or set CXX"
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
