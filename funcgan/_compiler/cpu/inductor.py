"""Hands a graph straight to Inductor, `torch.compile`'s backend.

Dynamo is left out: the graph is already flat and the layouts are already checked, so its guards would only
cost time.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._functorch import aot_autograd
from torch._functorch import config as autograd_config
from torch._inductor import codecache, compile_fx, config, cpp_builder
from torch._inductor.dtype_propagation import DtypePropagationOpsHandler

from funcgan._base.torch_patches import replaced
from funcgan._compiler.cpu import (
    cache,
    convolution,
    elementwise,
    freeing,
    inline_attention,
    inline_group_norms,
    kernels,
    materialize,
    matmul,
)
from funcgan._compiler.cpu.linking import PendingLibrary
from funcgan._compiler.program import Kernel

_GRAPHS_BEFORE_HEADERS = 6  # Precompiling the headers costs what it saves on three graphs.


def _options(ignore_cache: bool) -> dict[str, Any]:
    """The settings for Inductor, which raises an error on a name that it does not know."""
    # -fwrapv is explained in backends.options. -O2 builds in half the time of -O3, and Inductor vectorises.
    flags = f"{config.cpp.enable_floating_point_contract_flag} -fwrapv -O2 -g0"
    return {
        "cpp_wrapper": True,  # Calls between kernels cost no Python.
        "cpp_wrapper_build_separate": not ignore_cache,  # `PendingLibrary` builds the two files at once.
        "pattern_matcher": False,  # It would fuse attention and similar ops that were taken apart on purpose.
        "compile_threads": 1,
        "size_asserts": False,
        "layout_optimization": False,
        "fallback_random": True,
        "cpp.enable_floating_point_contract_flag": flags,
        # Inductor's trial builds take 10 s, to learn what torch already knows of the processor.
        "cpp.vec_isa_ok": True if kernels.INSTRUCTIONS else config.cpp.vec_isa_ok,
        "cpp_cache_precompile_headers": not ignore_cache and cache.library_count() >= _GRAPHS_BEFORE_HEADERS,
    } | ({"force_disable_caches": True} if ignore_cache else {})


def _fast_sympy() -> contextlib.AbstractContextManager[None]:
    """Inductor calls the slow `sympy.simplify` on each index to find its stride. Expanding the index will do.

    If that leaves an index unsimplified, Inductor takes its stride not to be 1, which is safe.
    """
    return replaced((sympy, "simplify", sympy.expand_mul))


def _one_table_of_dtypes() -> contextlib.AbstractContextManager[None]:
    """This class has one instance, whose table Inductor fills again for each op that it writes."""
    DtypePropagationOpsHandler()
    return replaced((DtypePropagationOpsHandler, "__init__", lambda _: None))


def _without_trial_run(module: fx.GraphModule) -> contextlib.AbstractContextManager[None]:
    """AOTAutograd runs a graph once just to learn which inputs it writes to, and which results are views.

    A lowered graph writes to no input and clones each result, so any new tensors give the same answer.
    """
    analyse = aot_autograd.run_functionalized_fw_and_collect_metadata
    results: Any = module.graph.output_node().args[0]

    def on_a_stand_in(function: Callable[..., Any], **options: Any) -> Any:
        # Inductor's own patterns, and other threads' graphs, come through here too.
        is_ours = any(cell.cell_contents is module for cell in getattr(function, "__closure__", None) or ())
        return analyse((lambda *_: [torch.empty(1) for _ in results]) if is_ours else function, **options)

    return replaced((aot_autograd, "run_functionalized_fw_and_collect_metadata", on_a_stand_in))


@contextlib.contextmanager
def _without_fallback_warnings() -> Iterator[None]:
    """Silences Inductor's remarks on the ops that it leaves to torch. No user can act on them."""
    with warnings.catch_warnings(), replaced((logging.getLogger("torch._inductor.ir"), "disabled", True)):
        warnings.filterwarnings("ignore", "Torchinductor does not support code generation for complex")
        warnings.filterwarnings("ignore", "`torch._prims_common.check` is deprecated")
        yield


def require_compiler() -> None:
    """Raises at once if there is no C++ compiler. Inductor would notice only after most of its work."""
    cpp_builder.get_cpp_compiler()


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Tensor], ignore_cache: bool
) -> tuple[Kernel, Callable[[], Path | None]]:
    """Returns the kernel, and a function that waits for the C++ compiler.

    That function returns the path of the library, or None if the library cannot run without Inductor's Python
    wrapper.
    """
    for op in (convolution, elementwise, inline_attention, inline_group_norms, materialize, matmul):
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
        _fast_sympy(),
        _one_table_of_dtypes(),
        _without_fallback_warnings(),
        _without_trial_run(module),
        # With no cache, the build's folder is gone once Inductor returns, so the build cannot go on.
        contextlib.nullcontext()
        if ignore_cache
        else replaced((codecache.CppWrapperCodeCache, "load_pybinding", PendingLibrary)),
        torch.autocast("cpu", enabled=False),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        # AOTAutograd's cache would skip `keep`. Its wrapper is not needed: the graph mutates nothing.
        autograd_config.patch(enable_autograd_cache=False),
        freeing.early(inputs),
    ):
        examples = [torch.empty(x.shape, dtype=x.dtype) for x in inputs]
        compile_fx.compile_fx(module, examples, inner_compile=keep, config_patches=_options(ignore_cache))
    if len(built) != 1:
        raise RuntimeError(f"Inductor made {len(built)} graphs, not one")
    kernel = built[0].current_callable
    is_self_contained = not built[0].constants and "custom_op_wrapper" not in built[0].source_code
    entry = kernel.__globals__["inductor_entry"]

    def library() -> Path | None:
        loaded = entry.finish() if isinstance(entry, PendingLibrary) else entry
        return Path(loaded.__self__.__file__) if is_self_contained else None

    return kernel, library
