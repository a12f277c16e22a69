"""Time the two forms of StyleGAN2's modulated convolution under double backward.

python benchmarks/modulation.py [--device cuda]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from funcgan.nets._style_layers import modulated_conv

Form = Callable[[Tensor, Tensor, Tensor], Tensor]

LAYERS = [(16, 128, 8), (16, 64, 16), (16, 32, 32), (4, 16, 128)]  # batch, channels, side


def grouped_conv(features: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """Each sample gets its own weight, and is one group of a single convolution."""
    weights = weight * rearrange(scales, "n i -> n 1 i 1 1")
    weights = weights * (weights.square().sum((2, 3, 4), keepdim=True) + 1e-8).rsqrt()
    outputs = F.conv2d(
        rearrange(features, "n i h w -> 1 (n i) h w"),
        rearrange(weights, "n o i y x -> (n o) i y x"),
        padding=1,
        groups=len(features),
    )
    return rearrange(outputs, "1 (n o) h w -> n o h w", n=len(features))


def double_backward(form: Form, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    """A layer's share of the path-length phase: slopes for the style and the layer below, differentiated."""
    features, weight, scales, noise = inputs
    slopes = torch.autograd.grad(form(features, weight, scales), (features, scales), noise, create_graph=True)
    return torch.autograd.grad(slopes[0].square().sum() + slopes[1].square().sum(), inputs)


def seconds(form: Form, inputs: list[Tensor]) -> float:
    start = time.perf_counter()
    double_backward(form, inputs)
    if inputs[0].device.type != "cpu":
        torch.accelerator.synchronize(inputs[0].device)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    torch.manual_seed(0)
    forms: list[Form] = [grouped_conv, modulated_conv]
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads, eager float32\n")
    print("| Batch | Channels | Side | Grouped, ms | Scaled activations, ms | Ratio |\n" + "|---" * 6 + "|")
    for batch, channels, side in LAYERS:
        maps = (batch, channels, side, side)
        shapes = [maps, (channels, channels, 3, 3), (batch, channels), maps]
        inputs = [torch.randn(shape, device=args.device, requires_grad=True) for shape in shapes]
        exact = [tensor.double() for tensor in inputs]
        torch.testing.assert_close(*(form(*exact[:3]) for form in forms))
        torch.testing.assert_close(*(double_backward(form, exact) for form in forms))
        # Interleaved, so that a busy machine slows both alike. The first round is a warm-up.
        rounds = [[seconds(form, inputs) for form in forms] for _ in range(args.repeats + 1)][1:]
        grouped, scaled = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"| {batch} | {channels} | {side} | {grouped:.1f} | {scaled:.1f} | {grouped / scaled:.2f} |")


if __name__ == "__main__":
    main()
