"""Replays a step as a CUDA graph, by `torch.compile`'s own implementation.

That keeps one memory pool for all the graphs on a device, and reuses its results' memory on the next replay.
"""

import os
import threading
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from funcgan._compiler.program import Kernel
from funcgan.errors import FuncganWarning

OPTIONS = {"triton.cudagraphs": True, "triton.cudagraph_or_error": True}

_REPLAYS_FROM = 3  # torch's first call warms up, and its second records.
_TOLERANCE = 0.01  # Atomic sums differ from run to run. A stale or overwritten result differs by far more.
_pool = threading.Lock()


def wanted(device: torch.device, mode: object) -> bool:
    return device.type == "cuda" and (
        mode == "reduce-overhead" or os.environ.get("FUNCGAN_CUDA_GRAPHS") == "1"
    )


def _copied(sources: Sequence[Tensor]) -> list[Tensor]:
    targets = [torch.empty_like(source) for source in sources]
    # One launch for each dtype: a mixed list falls back to one for each tensor.
    for dtype in {source.dtype for source in sources}:
        into, taken = ([x for x in side if x.dtype == dtype] for side in (targets, sources))
        torch._foreach_copy_(into, taken)
    return targets


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Counters are equal, and the rest is close as a whole."""
    pairs = list(zip(found, expected, strict=True))
    floats = [(a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)) for a, b in pairs if a.is_floating_point()]
    gap, size = (
        sum(float(x.double().norm()) for x in side)
        for side in ((a - b for a, b in floats), (b for _, b in floats))
    )
    return gap <= _TOLERANCE * size and all(torch.equal(a, b) for a, b in pairs if not a.is_floating_point())


class Replay:
    """Runs `capture`; or `plain`, once a capture has failed or a replay has differed from a plain run."""

    def __init__(self, capture: Kernel, plain: Kernel) -> None:
        self._capture, self._plain = capture, plain
        self._kernel: Kernel = self._first

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        return self._kernel(inputs)

    def _replay(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Results are copied out of the pool, so a later replay cannot overwrite a state that is held."""
        with _pool:
            torch.compiler.cudagraph_mark_step_begin()
            return _copied(self._capture(inputs))

    def _first(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        try:
            expected = self._replay(inputs)
            for _ in range(_REPLAYS_FROM - 1):
                found = self._replay([x.clone() for x in inputs])
            if not _agree(found, expected):
                raise RuntimeError("its first replay differs from a plain run")
        except Exception as error:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
            message = f"Cannot replay a CUDA graph: {cause}. The step goes on compiled, without one."
            warnings.warn(message, FuncganWarning, stacklevel=2)
            self._kernel = self._plain
            return self._plain(inputs)
        self._kernel = self._replay
        return expected
