"""The C++ kernels, compiled into a step, against torch in float64."""

import itertools
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import funcgan as fg
from funcgan._compiler import backends
from funcgan._compiler.cpu import cache, inline_products, kernels
from funcgan._modules.derivatives.attention import DifferentiableAttention

pytestmark = pytest.mark.skipif(not kernels.INSTRUCTIONS, reason="needs AVX2 on Linux")


def products(operands):
    results = []
    for a, a_t, b, b_t in operands:
        half = b.shape[2] // 2
        lefts, rights = (a[:, 1:], a_t.mT[:, 1:]), (b[..., half:], b_t.mT[..., half:], b[..., ::2])
        results += [left[1] @ right[1] for left, right in itertools.product(lefts, rights)]
        results += [lefts[1] @ rights[1], a[:1].expand(2, -1, -1) @ b]
    return results


CONVOLUTIONS = [  # The images' shape, the weight's, then the stride, padding, dilation and groups.
    ((7, 1, 12, 13), (17, 1, 5, 4), (1, 1), (0, 0)),
    ((5, 9, 17, 16), (70, 9, 4, 3), (2, 3), (1, 2)),
    ((1, 40, 33, 30), (24, 40, 3, 3), (1, 1), (1, 1)),
    ((3, 6, 4, 4), (1, 6, 4, 4), (1, 1), (0, 0)),
    ((2, 5, 9, 9), (6, 5, 1, 2), (3, 4), (0, 0)),
    ((5, 15, 13, 11), (27, 5, 3, 2), (2, 1), (1, 2), (2, 3), 3),
    ((2, 8, 700), (32, 4, 9), 4, 4, 1, 2),
    ((3, 20, 9, 12), (3, 20, 3, 5), (1, 1), (1, 0), (1, 2)),  # Its two sides trade places.
    ((1, 67, 6, 6), (70, 67, 4, 4), (2, 2), (1, 1)),  # Threads share the copying of its weight.
    # Winograd's form, with odd sides, each padding, and one or several turns of tiles.
    ((3, 32, 17, 14), (48, 32, 3, 3), (1, 1), (1, 0)),
    ((7, 64, 5, 4), (32, 64, 3, 3), (1, 1), (2, 2)),
]


def convolutions(operands):
    results = []
    for (images, weight), (_, _, *settings) in zip(operands, CONVOLUTIONS, strict=True):
        images, weight = images.detach().requires_grad_(), weight.detach().requires_grad_()
        output = (F.conv2d if images.ndim == 4 else F.conv1d)(images, weight, None, *settings)
        results += [output.detach(), *torch.autograd.grad(output, (images, weight), output.detach())]
    return results


NORMS = [((3, 32, 9, 7), 8), ((2, 48, 70), 1), ((5, 16), 4), ((1, 16, 2, 3, 4), 16)]  # A shape, and groups.


def group_norms(operands):
    results = []
    for index, (gradient, *tensors) in enumerate(operands):
        tensors = [x.detach().requires_grad_() for x in tensors[: 3 if index else 1]]
        output = F.group_norm(tensors[0], NORMS[index][1], *tensors[1:], eps=1e-3)
        results += [output.detach(), *torch.autograd.grad(output, tensors, gradient)]
    return results


ATTENTION = [
    (2, 3, 13, 21, 8),
    (1, 1, 1, 1, 1),
    (3, 1, 40, 300, 20),
]  # Batch, heads, queries, keys and width.


def attention(operands):
    """With its first and second derivatives. The keys are not contiguous."""
    results = []
    for index, (gradient, query, key, value) in enumerate(operands):
        tensors = query, key.transpose(0, 2).contiguous().transpose(0, 2), value, gradient
        inputs = [x.detach().requires_grad_() for x in tensors]
        with sdpa_kernel(SDPBackend.MATH) if query.dtype == torch.float64 else DifferentiableAttention():
            output = F.scaled_dot_product_attention(*inputs[:3], scale=(None, 0.3, 2.0)[index])
        first = torch.autograd.grad(output, inputs[:3], inputs[3], create_graph=True)
        second = torch.autograd.grad(first, inputs, (gradient, value, key))
        results += [x.detach() for x in (output, *first, *second)]
    return results


def updates(operands):
    rate = operands[0][0].sum()
    means = [0.9 * old + new * new * rate for old, new in operands]
    return means + [old - new / (mean.sqrt() + 2) for (old, new), mean in zip(operands, means, strict=True)]


def everything(operands):
    total = operands[2][-1][0].exp().sum()  # Large enough for Inductor to share it among the threads.
    return [
        *products(operands[0]),
        *convolutions(operands[1]),
        *updates(operands[2]),
        *group_norms(operands[3]),
        *attention(operands[4]),
        total,
    ]


@pytest.fixture(params=["native", "emulated AVX-512"])
def instructions(request, monkeypatch):
    """Vectors of 16 floats change every kernel's tiles and edges, so a processor with AVX2 tests them too."""
    if request.param == "native":
        return
    if kernels.INSTRUCTIONS != "AVX2":
        pytest.skip("this processor has AVX-512")
    header, digest = kernels.header, cache.digest
    emulation = Path(__file__).with_name("emulated_avx512.h").read_text()
    vectors = f"{emulation}{header('vectors')}static_assert(funcgan::LANES == 16);\n"
    monkeypatch.setattr(kernels, "header", lambda name: vectors if name == "vectors" else header(name))
    monkeypatch.setattr(cache, "digest", lambda pattern: digest(pattern) + emulation)
    monkeypatch.setattr(inline_products, "_LARGEST", math.inf)


@pytest.mark.slow
@pytest.mark.private_api
@pytest.mark.usefixtures("instructions")
@pytest.mark.skipif(
    not torch.__version__.startswith(backends.DIRECT_ENTRY), reason="this torch does not use these kernels"
)
def test_products_and_convolutions_on_every_edge_and_stride_as_the_number_of_threads_changes(monkeypatch):
    entries, load = set(), cache._load
    monkeypatch.setattr(cache, "_load", lambda entry: entries.add(entry) or load(entry))
    sizes = [(1, 2, 1), (7, 3, 17), (6, 16, 64), (13, 300, 33), (390, 70, 130), (2, 530, 49), (262, 19, 257)]
    matrices = [(torch.randn(2, m + 1, k), torch.randn(2, k, 2 * n)) for m, k, n in sizes]
    operands = (
        [(a, a.mT.contiguous(), b, b.mT.contiguous()) for a, b in matrices],
        [(torch.randn(images), torch.randn(weight)) for images, weight, *_ in CONVOLUTIONS],
        [(torch.rand(size), torch.randn(size)) for size in (1, 19, (3, 16), 40_001)],
        [(torch.randn(size), 5 + torch.randn(size), *torch.randn(2, size[1])) for size, _ in NORMS],
        [[torch.randn(b, h, length, d) for length in (q, q, k, k)] for b, h, q, k, d in ATTENTION],
    )
    expected = everything(fg.tree.map(torch.Tensor.double, operands))
    fast = fg.jit(everything, compile="require", verify=False)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        try:
            found = fast(operands)
        finally:
            torch.set_num_threads(1)
        for own, reference in zip(found, expected, strict=True):
            torch.testing.assert_close(
                own.double(), reference, rtol=0, atol=1e-5 * reference.abs().max() + 1e-6
            )
    assert len(entries) == 2  # A kernel's buffers are sized for the number of threads that it was built for.
