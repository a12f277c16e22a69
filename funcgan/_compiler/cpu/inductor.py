"""Hands a graph straight to Inductor, `torch.compile`'s backend.

Dynamo is left out: the graph is already flat and the layouts are already checked, so its guards would only
cost time.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch import config as autograd_config
from torch._inductor import compile_fx, config

from funcgan._compiler.cpu import (
    cache,
    convolution,
    freeing,
    hoist,
    inline_convolutions,
    inline_products,
    materialize,
    matmul,
)
from funcgan._compiler.passes import Pass
from funcgan._compiler.program import Kernel

PASSES: tuple[Pass, ...] = (inline_convolutions, inline_products, hoist)


def _options(clean: bool) -> dict[str, Any]:
    """Inductor raises on a name that it does not know."""
    # -fwrapv is explained in routes.options. -O2 builds in half the time of -O3, and Inductor vectorises.
    flags = f"{config.cpp.enable_floating_point_contract_flag} -fwrapv -O2 -g0"
    return {
        "cpp_wrapper": True,  # Calls between kernels cost no Python.
        "pattern_matcher": False,  # Its fused attention and the like were taken apart on purpose.
        "compile_threads": 1,
        "size_asserts": False,
        "layout_optimization": False,
        "fallback_random": True,
        "cpp.enable_floating_point_contract_flag": flags,
    } | ({"force_disable_caches": True, "cpp_cache_precompile_headers": False} if clean else {})


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Tensor], clean: bool
) -> tuple[Kernel, Path | None]:
    """The kernel, and its library if that needs nothing else. With `clean`, no cached file is trusted."""
    for op in (convolution, materialize, matmul):
        op.register_lowering()
    built: list[Any] = []

    def keep(*args: Any, **kwargs: Any) -> Any:
        built.append(compile_fx.compile_fx_inner(*args, **kwargs))
        return built[-1]

    # Inductor's own cache knows nothing of the code that funcgan's lowerings emit.
    tag = f"{cache.digest('cpu/*')} {torch.get_num_threads()} {torch.compiler.config.cache_key_tag}"
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        # AOTAutograd's cache would skip `keep`. Its wrapper is not needed: the graph mutates nothing.
        autograd_config.patch(enable_autograd_cache=False),
        freeing.early(),
    ):
        examples = [torch.empty(x.shape, dtype=x.dtype) for x in inputs]
        compile_fx.compile_fx(module, examples, inner_compile=keep, config_patches=_options(clean))
    if len(built) != 1:
        raise RuntimeError(f"Inductor made {len(built)} graphs, not one")
    kernel = built[0].current_callable
    alone = not built[0].constants and "custom_op_wrapper" not in built[0].source_code
    return kernel, Path(kernel.__globals__["inductor_entry"].__self__.__file__) if alone else None
