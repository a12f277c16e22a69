"""StyleGAN2's modulated convolution (Karras et al., 2020, equations 1 to 3)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgan.nets._precision import compute_dtype, widened, without_autocast
from funcgan.nets._resample import upsampling_conv

_EPSILON = 1e-8


def modulated_conv(
    features: Tensor, weight: Tensor, scales: Tensor, *, demodulate: bool = True, up: bool = False
) -> Tensor:
    """Convolve features (N, I, H, W) with a weight (O, I, k, k) times each sample's scales (N, I).

    Scaling the activations before and after one shared convolution gives the same result as a weight for each
    sample, and avoids a grouped convolution, whose double backward is slow: see benchmarks/modulation.py.
    """
    dtype = compute_dtype(features)
    scales = widened(scales)
    if demodulate and dtype == torch.float16:
        # Demodulation cancels any factor, so this changes nothing but the range.
        scales = scales / (torch.linalg.vector_norm(scales.detach(), torch.inf, 1, keepdim=True) + _EPSILON)
    features = features.to(dtype) * scales.to(dtype)[:, :, None, None]
    if up:
        features = upsampling_conv(features, weight)
    else:
        features = F.conv2d(features, weight, padding=weight.shape[-1] // 2)
    if not demodulate:
        return features
    with without_autocast(features):
        variance = F.linear(scales.square(), widened(weight).square().sum((2, 3)))
    return features * (variance + _EPSILON).rsqrt().to(dtype)[:, :, None, None]
