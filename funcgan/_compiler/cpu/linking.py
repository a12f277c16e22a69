"""Builds a graph's C++ on other threads, with its driver and its loops side by side."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch._inductor import codecache

from funcgan._base.torch_patches import replaced
from funcgan._compiler.cpu import small_buffers

_builds = ThreadPoolExecutor(os.cpu_count())


def _side_by_side(build: Callable[[str, Sequence[Any]], None]) -> Callable[[str, Sequence[Any]], None]:
    """Inductor's `build` takes a lock file, and runs its steps in turn. Only the last needs the others."""

    def run(lock: str, steps: Sequence[Any]) -> None:
        with ThreadPoolExecutor() as pool:
            for part in [pool.submit(build, f"{x.get_target_file_path()}.lock", [x]) for x in steps[:-1]]:
                part.result()
        build(lock, steps)

    return run


class PendingLibrary:
    """Stands in for a library's entry point while the C++ compiler is at work."""

    def __init__(self, **options: Any) -> None:
        options["needs_vec_isa"] = True  # The driver's file holds funcgan's own kernels too.
        options["main_code"] = small_buffers.moved_to_stack(options["main_code"])
        build = _side_by_side(codecache._worker_compile_cpp)  # noqa: SLF001
        with replaced((codecache, "_worker_compile_cpp", build)):
            self.finish = codecache.CppWrapperCodeCache.load_pybinding_async(
                submit_fn=_builds.submit, **options
            )

    def __call__(self, handles: Any) -> Any:
        return self.finish()(handles)
