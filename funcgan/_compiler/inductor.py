"""Hands a traced graph to Inductor, `torch.compile`'s backend, and keeps the result for the next run.

Dynamo is left out: the graph is already flat and the layouts are already checked, so its guards would only
cost time.
"""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import codecache, config
from torch._inductor.runtime.cache_dir_utils import cache_dir

from funcgan._compiler.lowerings import convolution, materialize, matmul
from funcgan.errors import CompileError

Kernel = Callable[[list[Tensor]], list[Tensor]]
Compiled = tuple[Kernel, list[int], list[int]]


def _options(device: torch.device) -> dict[str, Any]:
    options = {
        "cpp_wrapper": device.type == "cpu",  # Calls between kernels cost no Python.
        "pattern_matcher": False,  # Its fused attention and the like were taken apart on purpose.
        "compile_threads": 1 if device.type == "cpu" else config.compile_threads,
        "size_asserts": False,
        "layout_optimization": False,
    }
    # Keys are hashed by int64 products that wrap, which C++ leaves undefined: without -fwrapv, g++ was seen
    # to give other noise than eager. -O2 builds in half the time of -O3, and Inductor vectorises by itself.
    # It has no setting for extra flags, but pastes this one in as it is.
    flags = f"{config.cpp.enable_floating_point_contract_flag} -fwrapv -O2 -g0"
    known = {name: value for name, value in options.items() if hasattr(config, name)}
    return known | {"cpp.enable_floating_point_contract_flag": flags}


@functools.cache
def _digest(pattern: str) -> str:
    sources = sorted(path for path in Path(__file__).parent.rglob(pattern) if path.suffix in (".py", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _entry(traced: fx.GraphModule, inputs: Sequence[Tensor], variant: Any) -> Path:
    described = [(x.shape, x.dtype, x.device) for x in inputs]
    switches = sorted(
        item for item in os.environ.items() if item[0].startswith("TORCHINDUCTOR_") and "CACHE" not in item[0]
    )
    settings = (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
    )
    toolchain = (
        _digest("*"),
        torch.__version__,
        torch.version.git_version,
        torch.backends.cpu.get_cpu_capability(),
    )
    text = repr((toolchain, switches, settings, variant, described, traced.code))
    return Path(cache_dir(), "funcgan", hashlib.sha256(text.encode()).hexdigest() + ".json")


def _compile(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Any:
    from torch._inductor import compile_fx  # Slow to import, and not needed for a cached graph.

    for op in (convolution, materialize, matmul):
        op.register_lowering()
    built = []

    def keep(*args: Any, **kwargs: Any) -> Any:
        built.append(compile_fx.compile_fx_inner(*args, **kwargs))
        return built[-1]

    device = inputs[0].device
    examples = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in inputs]
    # Inductor's own cache knows nothing of the code that funcgan's lowerings emit.
    tag = f"{_digest('lowerings/*')} {torch.get_num_threads()} {torch.compiler.config.cache_key_tag}"
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        # AOTAutograd's cache would skip `keep`. Its wrapper is not needed: the graph mutates nothing.
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        compile_fx.compile_fx(module, examples, inner_compile=keep, config_patches=_options(device))
    if len(built) != 1:
        raise CompileError(f"Inductor made {len(built)} graphs, not one")
    return built[0]


def compile_graph(
    traced: fx.GraphModule,
    inputs: Sequence[Tensor],
    variant: Any,
    lower: Callable[[], tuple[fx.GraphModule, list[int], list[int]]],
) -> Compiled:
    """The kernel of the graph that `lower()` makes from `traced`, with the two index lists it gives."""
    entry = _entry(traced, inputs, variant)
    reusable = inputs[0].device.type == "cpu" and not config.force_disable_caches
    if reusable:
        try:
            stored = json.loads(entry.read_text())
            with config.patch(_options(inputs[0].device)):  # type: ignore[attr-defined]
                return codecache.PyCodeCache.load(stored["source"]).call, stored["used"], stored["sources"]
        except (OSError, ValueError, KeyError):
            pass  # Missing or damaged: compile it again.
    module, used, sources = lower()
    if not module.graph.output_node().args[0]:
        return (lambda _: []), used, sources
    graph = _compile(module, [inputs[index] for index in used])
    if reusable and not graph.constants and "custom_op_wrapper" not in graph.source_code:
        stored = {"source": graph.source_code, "used": used, "sources": sources}
        codecache.write_atomic(str(entry), json.dumps(stored), make_dirs=True)
    return graph.current_callable, used, sources
