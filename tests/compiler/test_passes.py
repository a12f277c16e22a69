"""Each graph pass against the untouched graph, on random architectures."""

import copy

import pytest
import torch
from compiler.interpreter import CPU_PASSES
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import funcgan as fg
from funcgan._compiler import passes, trace
from funcgan._compiler.cpu import kernels
from funcgan._compiler.passes import together

aten = torch.ops.aten
BY_NAME = {passes.name_of(each): each for each in (*passes.GENERAL, *CPU_PASSES, together)}
ALL = tuple(BY_NAME)
ACTIVATIONS = st.sampled_from([nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.SiLU, nn.Hardtanh, nn.PReLU, nn.Identity])
NORMS = st.sampled_from(
    [
        nn.Identity,
        nn.BatchNorm2d,
        lambda width: nn.GroupNorm(2, width),
        lambda width: nn.InstanceNorm2d(width, affine=True),
    ]
)


@st.composite
def convolutional(draw):
    channels = draw(st.integers(1, 5))
    shape, layers = (channels, draw(st.integers(12, 15)), draw(st.integers(12, 15))), []
    for _ in range(draw(st.integers(1, 2))):
        width = draw(st.sampled_from([2, 6]))
        kernel, stride, padding = (
            draw(st.tuples(*[st.integers(*span)] * 2)) for span in ((1, 4), (1, 2), (0, 2))
        )
        kind = draw(st.sampled_from([nn.Conv2d, nn.Conv2d, nn.ConvTranspose2d]))
        groups = 2 if channels % 2 == 0 and draw(st.booleans()) else 1
        dilation = draw(st.sampled_from([1, 1, 2])) if not layers else 1
        layers.append(kind(channels, width, kernel, stride, padding, dilation=dilation, groups=groups))
        layers += [draw(NORMS)(width), draw(ACTIVATIONS)()]
        channels = width
    return shape, [*layers, nn.Flatten()]


@st.composite
def dense(draw):
    layers = []
    for width in draw(st.lists(st.integers(1, 24), min_size=1, max_size=3)):
        layers += [nn.LazyLinear(width, bias=draw(st.booleans())), draw(ACTIVATIONS)()]
    return (draw(st.integers(1, 24)),), layers


def penalty_graph(shape, layers, dtype=torch.float64):
    """The graph of a WGAN-GP critic's gradients, its inputs, and what plain autograd gives for them."""
    torch.manual_seed(0)
    critic = nn.Sequential(*layers, nn.LazyLinear(1)).to(dtype)
    real, fake = torch.randn(2, 3, *shape, dtype=dtype)
    critic(real)
    model = fg.Model(critic)
    params, buffers = model.init()

    def gradients(real, fake, mix, *weights):
        held = {name: weight.detach().requires_grad_() for name, weight in zip(params, weights, strict=False)}
        statistics = dict(zip(buffers, weights[len(params) :], strict=True))

        def score(x):
            return model.apply(held, statistics, x)[0]

        loss = score(fake).mean() - score(real).mean() + fg.penalties.gradient_penalty(score, real, fake, mix)
        return [loss.detach() + score(real).detach().sum(), *torch.autograd.grad(loss, list(held.values()))]

    inputs = [real, fake, torch.rand(3, dtype=dtype), *params.values(), *buffers.values()]
    return trace.functionalize(trace.trace(gradients, inputs)[0], inputs, None), inputs, gradients(*inputs)


def run(names, module):
    passes.run([BY_NAME[name] for name in names], module)


def clone(module):
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    graph.set_codegen(copy.copy(module.graph._codegen))
    return torch.fx.GraphModule(module, graph)


def count(module, *targets):
    return sum(node.target in targets for node in module.graph.nodes)


def dcgan_like():
    return (1, 12, 12), [
        nn.Conv2d(1, 6, 4, 2, 1),
        nn.LeakyReLU(),
        nn.Conv2d(6, 6, 3, 2),
        nn.ReLU(),
        nn.Flatten(),
    ]


def mlp_like():
    return (24,), [nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 24), nn.LeakyReLU()]


@settings(max_examples=20)
@given(convolutional() | dense())
@example(dcgan_like())
@example(((3, 5, 5), [nn.Conv2d(3, 6, 1), nn.GroupNorm(2, 6), nn.Tanh(), nn.Conv2d(6, 2, 1), nn.Flatten()]))
@example(((3, 5, 5), [nn.Conv2d(3, 6, 3), nn.GroupNorm(2, 6), nn.Tanh(), nn.Conv2d(6, 2, 3), nn.Flatten()]))
@example(((6, 7, 8), [nn.ConvTranspose2d(6, 3, (3, 4), 2, (1, 0), (1, 0)), nn.Tanh(), nn.Flatten()]))
def test_each_pass_alone_and_all_together_keep_the_gradients(architecture):
    untouched, inputs, expected = penalty_graph(*architecture)
    torch.testing.assert_close(untouched(*inputs), expected, rtol=1e-8, atol=1e-9)
    for names in [*(("tidy", name) for name in ALL), ALL]:
        module = clone(untouched)
        run(names, module)
        torch.testing.assert_close(
            module(*inputs), expected, rtol=1e-8, atol=1e-9, msg=lambda m, n=names: f"{n}: {m}"
        )


@pytest.mark.parametrize(
    ("name", "architecture", "targets", "change"),
    [
        ("fold_zeros", mlp_like, [aten.mm.default], -3),
        ("share", mlp_like, [aten.addmm.default], -3),
        ("merge_products", mlp_like, [aten.mm.default], -4),
        ("weight_gradients", dcgan_like, [aten.convolution.default], -2),
        (
            "pointwise_convolutions",
            lambda: ((3, 4, 4), [nn.Conv2d(3, 6, 1), nn.ReLU(), nn.Flatten()]),
            [aten.convolution.default],
            -4,
        ),
        ("thin_convolutions", dcgan_like, [aten.mm.default], +1),
    ],
)
def test_a_pass_does_its_work(name, architecture, targets, change):
    module, *_ = penalty_graph(*architecture())
    run(ALL[: ALL.index(name)], module)
    before = count(module, *targets)
    run([name], module)
    assert count(module, *targets) - before == change


@pytest.mark.skipif(not kernels.INSTRUCTIONS, reason="needs AVX2 on Linux")
@settings(max_examples=5)
@given(dense())
def test_inline_products_replace_every_fp32_product(architecture):
    module, inputs, expected = penalty_graph(*architecture, dtype=torch.float32)
    run(ALL, module)
    assert count(module, aten.mm.default, aten.addmm.default) == 0
    torch.testing.assert_close(module(*inputs), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(not kernels.INSTRUCTIONS, reason="needs AVX2 on Linux")
@settings(max_examples=6)
@given(convolutional())
@example(dcgan_like())
@example(((6, 7, 8), [nn.ConvTranspose2d(6, 5, (3, 4), 2, (1, 0), (1, 0)), nn.Tanh(), nn.Flatten()]))
def test_inline_convolutions_replace_every_plain_fp32_convolution(architecture):
    module, inputs, expected = penalty_graph(*architecture, dtype=torch.float32)
    run(ALL, module)
    layers = [layer for layer in architecture[1] if hasattr(layer, "dilation")]
    if all(layer.groups == 1 and layer.dilation == (1, 1) for layer in layers):
        assert count(module, aten.convolution.default, aten.convolution_backward.default) == 0
    found, expected = (torch.cat([x.flatten() for x in side]) for side in (module(*inputs), expected))
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("poisoned", range(3, 8))
def test_an_overflow_in_any_weight_survives_the_folding_of_zeros(poisoned):
    module, inputs, _ = penalty_graph(*mlp_like())
    run(ALL, module)
    inputs[poisoned] = torch.full_like(inputs[poisoned], torch.inf)
    assert not all(gradient.isfinite().all() for gradient in module(*inputs))
