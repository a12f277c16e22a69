"""Replays a compiled kernel as a CUDA graph. Off unless FUNCGAN_CUDA_GRAPHS=1: no GPU has run it yet."""

import os
import threading
from collections.abc import Callable

import torch
from torch import Tensor

Kernel = Callable[[list[Tensor]], list[Tensor]]


def wanted(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("FUNCGAN_CUDA_GRAPHS") == "1"


def _capture(kernel: Kernel, inputs: list[Tensor]) -> tuple[Callable[[], None], list[Tensor]]:
    """A function that reruns `kernel` on the memory of `inputs`, and the tensors that it writes."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        kernel(list(inputs))  # Autotuning and library set-up cannot be captured.
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = kernel(list(inputs))
    return graph.replay, list(outputs)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
    # One launch for each dtype: a mixed list falls back to one for each tensor.
    for dtype in {tensor.dtype for tensor in targets}:
        torch._foreach_copy_(
            [x for x in targets if x.dtype == dtype], [x for x in sources if x.dtype == dtype]
        )
    return targets


def replayed(kernel: Kernel, examples: list[Tensor]) -> Kernel:
    """Results are copied out of the graph's memory, so a later replay cannot overwrite a state still held."""
    fixed_inputs = [tensor.clone() for tensor in examples]
    replay, fixed_outputs = _capture(kernel, fixed_inputs)
    lock = threading.Lock()

    def call(inputs: list[Tensor]) -> list[Tensor]:
        with lock:
            _copy(fixed_inputs, inputs)
            replay()
            return _copy([torch.empty_like(tensor) for tensor in fixed_outputs], fixed_outputs)

    return call
