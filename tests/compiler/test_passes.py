"""Each graph pass against the untouched graph, on random architectures."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from compiler.interpreter import CPU_PASSES
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import funcgan as fg
from funcgan._base import pytrees
from funcgan._compiler import passes
from funcgan._compiler.cpu import elementwise, kernels
from funcgan._compiler.passes import together
from funcgan._compiler.recording import trace

aten = torch.ops.aten
BY_NAME = {passes.name_of(each): each for each in (*passes.GENERAL, *CPU_PASSES, together)}
ALL = tuple(BY_NAME)
ACTIVATIONS = st.sampled_from(
    [nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.SiLU, nn.Hardtanh, nn.PReLU, nn.Identity, lambda: nn.GELU("tanh")]
)
NORMS = st.sampled_from(
    [
        nn.Identity,
        nn.BatchNorm2d,
        lambda width: nn.GroupNorm(2, width),
        lambda width: nn.InstanceNorm2d(width, affine=True),
    ]
)


def first_everyday(first, *others):
    """Parameters of a test, of which all but the first are left to the slow set."""
    return [first, *(pytest.param(*(x if type(x) is tuple else [x]), marks=pytest.mark.slow) for x in others)]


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
    return _LazyGraphModule(module, graph)  # It writes its Python code only if it is called.


def calls_in(module):
    return [(node.name, node.target, repr(node.args), repr(node.kwargs)) for node in module.graph.nodes]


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


def padded(mode):
    convolutions = (nn.Conv2d(n, 6, 3, padding=(1, 2), padding_mode=mode) for n in (1, 6))
    return (1, 5, 6), [*(layer for each in convolutions for layer in (each, nn.Tanh())), nn.Flatten()]


def mlp_like():
    return (24,), [nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 24), nn.LeakyReLU()]


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def checkpointed():
    return (2, 4, 4), [Checkpointed(nn.Conv2d(2, 3, 3), nn.Tanh()), nn.Flatten()]


@functools.cache
def _traced(architecture):
    return penalty_graph(*architecture())


def traced_once(architecture):
    """A copy of `penalty_graph`'s result, which a test may change."""
    module, inputs, expected = _traced(architecture)
    return clone(module), list(inputs), expected


def keeps_the_gradients(case):
    untouched, inputs, expected = case
    torch.testing.assert_close(untouched(*inputs), expected, rtol=1e-8, atol=1e-9)
    tidied, checked = clone(untouched), []
    run(["tidy"], tidied)
    for names in [*([name] for name in ALL), ALL]:
        module = clone(untouched if names is ALL else tidied)
        run(names, module)
        if (calls := calls_in(module)) not in checked:  # All passes that find nothing to do give one graph.
            checked.append(calls)
            torch.testing.assert_close(
                module(*inputs), expected, rtol=1e-8, atol=1e-9, msg=lambda m, n=names: f"{n}: {m}"
            )


@pytest.mark.parametrize("architecture", [dcgan_like, mlp_like, checkpointed])
def test_each_pass_alone_and_all_together_keep_the_gradients(architecture):
    keeps_the_gradients(traced_once(architecture))


@pytest.mark.slow
@settings(max_examples=20)
@given(convolutional() | dense())
@example(((5,), [nn.Linear(5, 9), nn.GELU("tanh")]))
@example(padded("reflect"))
@example(padded("replicate"))
@example(((3, 5, 5), [nn.Conv2d(3, 6, 1), nn.GroupNorm(2, 6), nn.Tanh(), nn.Conv2d(6, 2, 1), nn.Flatten()]))
@example(((3, 5, 5), [nn.Conv2d(3, 6, 3), nn.GroupNorm(2, 6), nn.Tanh(), nn.Conv2d(6, 2, 3), nn.Flatten()]))
@example(((6, 7, 8), [nn.ConvTranspose2d(6, 3, (3, 4), 2, (1, 0), (1, 0)), nn.Tanh(), nn.Flatten()]))
def test_they_keep_the_gradients_of_random_architectures(architecture):
    keeps_the_gradients(penalty_graph(*architecture))


@pytest.mark.parametrize(
    ("name", "architecture", "targets", "change"),
    [
        ("fold_zeros", mlp_like, [aten.mm.default], -3),
        ("share", mlp_like, [aten.addmm.default], -3),
        ("merge_products", mlp_like, [aten.mm.default], -4),
        ("weight_gradients", dcgan_like, [aten.convolution.default], -2),
        ("thin_convolutions", dcgan_like, [aten.mm.default], +1),
    ],
)
def test_a_pass_does_its_work(name, architecture, targets, change):
    module, inputs, expected = traced_once(architecture)
    run(ALL[: ALL.index(name)], module)
    before = count(module, *targets)
    run([name], module)
    assert count(module, *targets) - before == change
    torch.testing.assert_close(module(*inputs), expected, rtol=1e-8, atol=1e-9)


needs_kernels = pytest.mark.skipif(not kernels.INSTRUCTIONS, reason="needs AVX2 on Linux")


def runs_on_funcgans_kernels(architecture):
    module, inputs, expected = penalty_graph(*architecture, dtype=torch.float32)
    run(ALL, module)
    layers = [layer for layer in architecture[1] if hasattr(layer, "dilation")]
    if not layers:
        assert count(module, aten.mm.default, aten.addmm.default) == 0
        torch.testing.assert_close(module(*inputs), expected, rtol=1e-4, atol=1e-5)
    elif all(layer.groups == 1 for layer in layers):
        assert count(module, aten.convolution.default, aten.convolution_backward.default) == 0
    found, expected = (torch.cat([x.flatten() for x in side]) for side in (module(*inputs), expected))
    assert (found - expected).norm() < 1e-4 * expected.norm()


@needs_kernels
@pytest.mark.parametrize("architecture", [dcgan_like, mlp_like])
def test_inline_kernels_replace_every_fp32_product_and_plain_convolution(architecture):
    runs_on_funcgans_kernels(architecture())


@pytest.mark.slow
@needs_kernels
@settings(max_examples=10)
@given(convolutional() | dense())
@example(((6, 7, 8), [nn.ConvTranspose2d(6, 5, (3, 4), 2, (1, 0), (1, 0)), nn.Tanh(), nn.Flatten()]))
@example(
    ((32, 8, 9), [nn.Conv2d(32, 48, 3, padding=1), nn.Tanh(), nn.ConvTranspose2d(48, 32, 3), nn.Flatten()])
)
def test_they_replace_those_of_random_architectures(architecture):
    runs_on_funcgans_kernels(architecture)


class Attends(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options, self.project = options, nn.Linear(8, 24)

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*heads, **self.options).flatten(1)


@needs_kernels
@pytest.mark.parametrize(
    ("layer", "expected"),
    first_everyday(
        (Attends, {"short_attention", "short_attention_first", "short_attention_second"}),
        (lambda: Attends(is_causal=True), set()),
        (lambda: nn.GroupNorm(4, 16), {"group_norm", "group_norm_gradients"}),
        (lambda: nn.GroupNorm(4, 16, affine=False), {"group_norm", "group_norm_gradients"}),
    ),
)
def test_inline_kernels_replace_group_norm_and_plain_attention(layer, expected):
    layers = [nn.Linear(8, 8), layer(), nn.GELU("tanh"), nn.Flatten()]
    module, inputs, gradients = penalty_graph((16, 8), layers, torch.float32)
    run(ALL, module)
    names = {str(node.target).split(".")[1] for node in module.graph.nodes if "." in str(node.target)}
    assert {name for name in names if name.startswith(("short_", "group_norm"))} == expected
    assert not any(name.startswith("gelu") for name in names)
    torch.testing.assert_close(module(*inputs), gradients, rtol=1e-4, atol=1e-5)


def test_an_overflow_in_any_weight_survives_the_folding_of_zeros():
    module, inputs, _ = traced_once(mlp_like)
    run(ALL, module)
    for index in range(3, 8):
        poisoned = [torch.full_like(x, torch.inf) if i == index else x for i, x in enumerate(inputs)]
        assert not all(gradient.isfinite().all() for gradient in module(*poisoned))


def graph_of(function, inputs):
    return trace.functionalize(trace.trace(function, inputs)[0], inputs, None), inputs, function(*inputs)


def holds(module, inputs, expected, names=ALL):
    run(names, module)
    torch.testing.assert_close(module(*inputs), expected, rtol=1e-8, atol=1e-9)
    return module


def r1_graph(shape, layers, bf16=False):
    real = torch.randn(3, *shape, dtype=torch.float32 if bf16 else torch.float64)
    critic = nn.Sequential(*layers, nn.LazyLinear(1)).to(real.dtype)
    critic(real)
    params = dict(critic.named_parameters())

    def gradients(real, *weights):
        held = {name: weight.detach().requires_grad_() for name, weight in zip(params, weights, strict=True)}

        @torch.autocast("cpu", enabled=bf16, cache_enabled=False)
        def score(x):
            return torch.func.functional_call(critic, held, x).to(x.dtype)

        loss = F.softplus(-score(real)).mean() + F.softplus(score(real.cos())).mean()
        return list(torch.autograd.grad(loss + fg.penalties.r1(score, real), list(held.values())))

    return graph_of(gradients, [real, *(param.detach() for param in params.values())])


def kernels_run(module):
    nodes = module.graph.find_nodes(op="call_function", target=aten.convolution_backward.default)
    return sum(user.args[1] < 2 for node in nodes for user in node.users)


class Parallel(nn.Sequential):
    def forward(self, x):
        return sum(layer(x) for layer in self)


class AcrossSamples(nn.Module):
    def forward(self, x):
        return x + x.roll(1, 0) + x.mean(0) + x.reshape(1, -1).flip(1).reshape(x.shape)


@pytest.mark.parametrize(
    ("middle", "saved"),
    first_everyday(
        (lambda: [nn.LeakyReLU()], 3),
        (lambda: [nn.ReLU(), Parallel(nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.Identity())], 5),
        (lambda: [nn.Upsample(scale_factor=2.0, mode="bilinear"), nn.ReLU(), nn.AvgPool2d(2)], 3),
        (lambda: [nn.Tanh()], 2),
        (lambda: [AcrossSamples(), nn.ReLU()], 2),
    ),
)
def test_r1s_pass_is_reused_as_far_as_the_critic_is_linear_in_each_sample(middle, saved):
    layers = [nn.Conv2d(2, 4, 3), *middle(), nn.Conv2d(4, 4, 3, 2), nn.LeakyReLU(), nn.Flatten()]
    module, *case = r1_graph((2, 7, 7), layers)
    before = kernels_run(holds(module, *case, ALL[: ALL.index("reuse_gradients")]))
    assert before - kernels_run(holds(module, *case, ["reuse_gradients"])) == saved
    holds(module, *case)


def test_in_bf16_each_weight_is_cast_once_and_r1_saves_as_much_as_in_fp32():
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 3), nn.LeakyReLU(), nn.Conv2d(4, 4, 3, 2), nn.LeakyReLU(), nn.Flatten()]
    module, inputs, expected = r1_graph((2, 7, 7), layers, bf16=True)
    run(ALL[: ALL.index("reuse_gradients")], module)
    before = kernels_run(module)
    run(["reuse_gradients"], module)
    assert before - kernels_run(module) == 3
    for weight in module.graph.find_nodes(op="placeholder")[1:]:
        assert [user.target for user in weight.users] == [aten._to_copy.default]
    for found, plain in zip(module(*inputs), expected, strict=True):
        assert found.dtype == torch.float32 and (found - plain).norm() < 0.02 * plain.norm()


def spectrum(x):
    return torch.stft(x.flatten(1), 8, 3, window=torch.ones(8, dtype=x.dtype), return_complex=True)


@pytest.mark.parametrize(
    "function",
    first_everyday(
        lambda x: spectrum(x).abs(),
        lambda x: torch.view_as_real(spectrum(x).conj().resolve_conj() * spectrum(x.sin())),
        lambda x: F.adaptive_avg_pool2d(x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2), 1),
        lambda x: x.as_strided((3, 4), (2, 5), 7),
        lambda x: x[1].as_strided((4, 3), (1, 4)),
        lambda x: x.transpose(1, 2).as_strided((2, 2, 3), (1, 0, 9), 3),
    ),
)
def test_ops_that_read_strides_hold_no_pass_back(function):
    def gradients(*given):
        given = [x.detach().requires_grad_() for x in given]
        return list(torch.autograd.grad(function(F.conv2d(*given)).sin().sum(), given))

    case = graph_of(gradients, [torch.randn(shape).double() for shape in ((2, 3, 5, 5), (4, 3, 2, 2))])
    assert passes.layouts.reads_strides(case[0]) and not passes.layouts.reads_strides(holds(*case))


@pytest.mark.slow
def test_a_view_beyond_its_operand_is_left_as_it_is():
    holds(*graph_of(lambda x: [(x * 2)[1].as_strided((3,), (1,), 0) + 1], [torch.randn(2, 3)]))


@pytest.mark.parametrize("affine", first_everyday(True, False))
def test_instance_norm_keeps_its_samples_and_channels_apart(affine):
    layers = [nn.Conv2d(2, 4, 3), nn.InstanceNorm2d(4, affine=affine), nn.ReLU(True), nn.Flatten()]
    module = holds(*r1_graph((2, 6, 6), layers))
    assert count(module, aten.native_batch_norm_backward.default, aten.var_mean.correction) == 0
    reshapes = module.graph.find_nodes(op="call_function", target=aten.reshape.default)
    assert reshapes and not any(node.args[1] == [1, 12, 4, 4] for node in reshapes)


def test_one_dimensional_convolutions_become_two_dimensional():
    layers = [nn.Conv1d(2, 4, 3, dilation=2), nn.SiLU(), nn.ConvTranspose1d(4, 6, 4, 2, 1, 1, groups=2)]
    module = holds(*penalty_graph((2, 9), [*layers, nn.InstanceNorm1d(6), nn.Tanh(), nn.Flatten()]))
    convolutions = module.graph.find_nodes(op="call_function", target=aten.convolution.default)
    assert {node.meta["val"].ndim for node in convolutions} == {4}


@needs_kernels
@pytest.mark.parametrize("clipped", first_everyday(False, True))
def test_an_optimisers_arithmetic_becomes_one_call_a_tensor(clipped):
    optimizer = fg.optim.adam(0.1, weight_decay=0.1)
    optimizer = fg.optim.clip_by_norm(optimizer, 0.5) if clipped else optimizer
    params = [torch.randn(shape) for shape in ((3,), (2, 5), (2,), (4, 1))]
    inputs, structure = pytrees.flatten((params, optimizer.init(params)))

    @torch.no_grad()
    def update(*flat):
        params, state = structure.unflatten(flat)
        updates, state = optimizer.update([param.sin() for param in params], state, params)
        return fg.tree.leaves((fg.optim.apply_updates(params, updates), state))

    module, _, expected = graph_of(update, inputs)
    run(ALL, module)
    assert count(module, elementwise.OP) == 4 and count(module, aten.sqrt.default) <= clipped
    torch.testing.assert_close(module(*inputs), expected)


@pytest.mark.parametrize("mode", first_everyday("zeros", "reflect", "replicate"))
def test_op_by_op_activations_of_grey_images_stay_channels_last(mode):
    shape, layers = padded(mode)
    net, images, seen = nn.Sequential(*layers).requires_grad_(False), torch.randn(3, *shape), []

    class Layouts(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op.overloadpacket in (aten.tanh, aten.reflection_pad2d, aten.replication_pad2d):
                seen.append(result.is_contiguous(memory_format=torch.channels_last))
            return result

    fast = fg.jit(lambda x: net(x), compile="trace", verify=False)  # A check runs the plain function too.
    fast(images)
    with Layouts():
        found = fast(images)
    assert len(seen) >= 2 and all(seen)
    torch.testing.assert_close(found, net(images))


def test_op_by_op_results_share_no_memory_and_nothing_needed_is_overwritten():
    def function(x, weight):
        y, z = F.conv2d(x, weight), x + x
        row, corner = y[0], z[0]
        copies = (x.clone(), y.clone(), row.clone(), row.clone(), y.split(1)[0].clone())
        return *copies, (y + 1) * 2, y * y, (z * 3)[1] + corner

    inputs = (torch.randn(2, 1, 3, 3), torch.randn(1, 1, 2, 2))
    fast = fg.jit(function, compile="trace", verify=False)
    fg.testing.assert_pure(fast, *inputs)
    torch.testing.assert_close(found := fast(*inputs), function(*inputs))
    assert len({x.untyped_storage().data_ptr() for x in (*inputs, *found)}) == 10
