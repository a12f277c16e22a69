"""The backends that can run a traced graph, and the choice among them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from funcgan._base import collectives, pytrees
from funcgan._compiler import cuda_graphs, early_release, garbage_collection, guards, passes, policy
from funcgan._compiler.graph import Graph, Wiring
from funcgan._compiler.own_memory import separating_results
from funcgan._compiler.passes import (
    channels_last,
    delay_replays,
    flat_convolutions,
    plain_variance,
    reuse_gradients,
    spare_memory,
    split_channels,
    thin_convolutions,
    together,
    weight_gradients,
)
from funcgan._compiler.program import Kernel
from funcgan._compiler.recording import trace

# A backend takes a graph, and a function to call if there will be a wait. Only one that came from
# `without_waiting` may return None.
Backend = Callable[[Graph, Callable[[], None]], tuple[Kernel, Wiring] | None]

# The versions of torch with which the tests call Inductor directly. Others get only the public API.
DIRECT_ENTRY = ("2.13", "2.14")
PASSES: dict[str, tuple[passes.Pass, ...]] = {
    "cpu": (
        weight_gradients,
        reuse_gradients,
        flat_convolutions,
        split_channels,
        plain_variance,
        thin_convolutions,
        channels_last,
        delay_replays,
    ),
    "cuda": (weight_gradients, reuse_gradients, delay_replays, together),
}

# The passes have placed a sharded step's collectives. Inductor would move each gather back to its first use,
# and keep freed gradients for later ones of their size.
_IN_ORDER = {"reorder_for_peak_memory": False, "reorder_for_locality": False, "allow_buffer_reuse": False}


def op_by_op(graph: Graph, announce: Callable[[], None]) -> tuple[Kernel, Wiring]:
    """Runs the improved graph with PyTorch's own kernels, so it needs no C++ compiler."""
    for_inductor = (delay_replays, together)
    module, wiring = graph.lower([x for x in PASSES.get(graph.device.type, ()) if x not in for_inductor])
    spare_memory.run(module)
    return early_release.consuming_its_inputs(module), wiring


def direct(graph: Graph, announce: Callable[[], None], wait: bool = True) -> tuple[Kernel, Wiring] | None:
    """Compiles for a CPU by calling Inductor directly, and keeps the library in funcgan's own cache."""
    if graph.gathers:  # Inductor's C++ driver cannot call these collectives.
        return torch_compile(graph, announce)
    # These use private API, on which no other backend may depend.
    from funcgan._compiler.cpu import cache, direct_passes

    lower = functools.partial(graph.lower, (*PASSES["cpu"], *direct_passes.PASSES))

    @garbage_collection.paused()  # Inductor makes millions of objects, which each collection would visit.
    def build(ignore_cache: bool) -> cache.Finish:
        from funcgan._compiler.cpu import inductor  # Importing Inductor takes seconds.

        inductor.require_compiler()
        announce()
        module, wiring = lower()
        if not module.graph.output_node().args[0]:
            return lambda: ((lambda _: []), wiring, None)
        inputs = graph.inputs
        with guards.never_rewound():
            kernel, library = inductor.compile_graph(
                module, [inputs[index] for index in wiring.used], ignore_cache
            )
        return lambda: (kernel, wiring, library())

    def interpret(inputs: list[Tensor]) -> Sequence[Tensor]:
        return lower()[0].forward(*inputs)

    if (built := cache.kernel_of(graph, build, wait)) is None:
        return None
    kernel = separating_results(built[0])
    # Inductor's C++ code calls `bernoulli_`, which dropout uses, without torch's dispatcher.
    masks = graph.draws and "bernoulli" in graph.trace.graph.code
    return guards.drawing_directly(kernel, interpret) if masks else kernel, built[1]


def options(device: torch.device) -> dict[str, Any]:
    """What is asked of `torch.compile`, which raises on a name that it does not know."""
    chosen: dict[str, Any] = {"fallback_random": True}  # The numbers that an eager draw gives.
    if device.type == "cpu":
        # Keys are hashed by int64 products that wrap, which C++ leaves undefined: without -fwrapv, g++ was
        # seen to give other noise than eager. Inductor has no setting for flags, but pastes this one in.
        chosen["cpp.enable_floating_point_contract_flag"] = "off -fwrapv"
        return chosen
    if torch.__version__ < "2.12":  # Its scheduler fails on our foreach ops (pytorch/pytorch#176591).
        chosen["loop_ordering_after_fusion"] = False
    if torch.are_deterministic_algorithms_enabled():
        chosen["deterministic"] = True  # No reduction is tuned by timing.
    return chosen


def _compiled(module: fx.GraphModule, chosen: dict[str, Any]) -> Kernel:
    # Each graph's forward is a code object of its own, so Dynamo's limit on recompiles is not shared.
    function = torch.compile(trace.forward_of(module), fullgraph=True, dynamic=False, options=chosen)
    has_run = False

    def kernel(inputs: list[Tensor]) -> Sequence[Tensor]:
        nonlocal has_run
        with torch.no_grad():
            if has_run and isinstance(inputs, early_release.DonatedInputs):
                return early_release.call_and_release(function, inputs)
            if has_run:
                return function(*inputs)
            try:
                with guards.never_rewound(), garbage_collection.paused():
                    results = function(*inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # A damaged entry in torch's cache would fail on every later run too.
                uncached = torch.compiler.config.patch(force_disable_caches=True)  # type: ignore[attr-defined]
                with uncached, guards.never_rewound():
                    results = function(*inputs)
        has_run = True
        return results

    return separating_results(kernel)


def torch_compile(graph: Graph, announce: Callable[[], None]) -> tuple[Kernel, Wiring]:
    """Compiles through PyTorch's public API. CUDA uses this, as does any torch outside `DIRECT_ENTRY`."""
    announce()
    module, wiring = graph.lower(PASSES.get(graph.device.type, ()))
    return _compiled(module, options(graph.device) | (_IN_ORDER if graph.gathers else {})), wiring


def replayed(graph: Graph, announce: Callable[[], None]) -> tuple[Kernel, Wiring]:
    if graph.gathers:
        return torch_compile(graph, announce)
    announce()
    module, wiring = graph.lower(PASSES["cuda"])
    kernel = _compiled(module, options(graph.device))
    talks = any(collectives.is_collective(node.target) for node in module.graph.nodes)
    tensors = pytrees.leaves([node.meta.get("val") for node in module.graph.nodes])
    uses_host = any(tensor.device != graph.device for tensor in tensors)
    # Recording runs the kernel again, which would repeat a draw or a collective. It leaves out host work.
    return kernel if talks or graph.draws or uses_host else cuda_graphs.Replay(kernel), wiring


def choose(device: torch.device, option: object) -> Backend:
    """The backend for a graph on `device`, given the user's `compile` argument."""
    if policy.for_option(option).mode is policy.ExecutionMode.TRACED:
        return op_by_op
    if device.type == "cpu" and ".".join(torch.__version__.split(".")[:2]) in DIRECT_ENTRY:
        return direct
    return replayed if cuda_graphs.wanted(device, option) else torch_compile


def without_waiting(backend: Backend) -> Backend:
    """`backend`, changed if possible to return None as soon as the C++ compiler has started."""
    return functools.partial(direct, wait=False) if backend is direct else backend
