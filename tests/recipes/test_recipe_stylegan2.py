import copy
from functools import partial
from unittest import mock

import pytest
import torch
from engine.plain import adams, assert_matches, descend, mlp, randn, slopes, taped, torch_adam, train
from torch import nn
from torch.nn.functional import softplus
from torch.utils._python_dispatch import TorchDispatchMode

import funcgan as fg
from funcgan.testing import assert_finite, assert_trees_close, max_compiles

pytestmark = pytest.mark.usefixtures("traced")


class Synthesis(nn.Module):
    """A user's own: three style layers, a noise input, and a bias that the path length does not reach."""

    def __init__(self):
        super().__init__()
        self.body, self.strength = mlp(12, 6, 8), nn.Parameter(randn(()))
        self.bias = nn.Parameter(randn(2, 1, 1))

    def forward(self, styles):
        images = self.body(styles.flatten(1)).view(-1, 2, 2, 2)
        return (images + self.strength * torch.randn_like(images)).tanh() + self.bias


def own_nets():
    return mlp(3, 4, 4), Synthesis(), nn.Sequential(nn.Flatten(), mlp(8, 5, 1))


def library_nets():
    sizes = {"width": 2, "max_width": 4}
    return (
        fg.nets.StyleMapping(3, 4, depth=1),
        fg.nets.StyleSynthesis(16, 1, 4, **sizes),
        fg.nets.StyleCritic(16, 1, **sizes),
    )


def plain_cycle(mapping, synthesis, critic, batches, tape, layers):
    generator = nn.ModuleDict({"mapping": mapping, "synthesis": synthesis})
    average, path_mean = copy.deepcopy(generator), 0.0
    generator_adam, critic_adam = torch_adam(generator, ratio=4 / 5), torch_adam(critic, ratio=16 / 17)

    def styles():
        first, second = mapping(tape.popleft()), mapping(tape.popleft())
        cuts, mixed = tape.popleft().flatten(), tape.popleft().flatten()
        rows = zip(first, second, cuts, mixed, strict=True)
        return torch.stack(
            [torch.stack([b if on and i >= c else a for i in range(layers)]) for a, b, c, on in rows]
        )

    for step, real in enumerate(batches):
        descend((generator_adam, softplus(-critic(synthesis(styles()))).mean()))
        if step % 4 == 0:
            latents, noise = styles(), tape.popleft()
            assert len(latents) == len(real) // 2
            projection = (synthesis(latents) * noise).sum() / real.shape[-1]
            (gradient,) = torch.autograd.grad(projection, latents, create_graph=True)
            lengths = gradient.square().sum(2).mean(1).sqrt()
            path_mean += 0.01 * (lengths.mean().item() - path_mean)
            descend((generator_adam, 4 * 2 * (lengths - path_mean).square().mean()))
        fake = synthesis(styles()).detach()
        descend((critic_adam, softplus(-critic(real)).mean() + softplus(critic(fake)).mean()))
        if step % 16 == 0:
            descend((critic_adam, 16 * 3.0 / 2 * slopes(critic, real).square().mean()))
        keep = 0.5 ** (1 / min(4, step / 2)) if step else 0.0
        for mean, now in zip(average.parameters(), generator.parameters(), strict=True):
            mean.data = keep * mean.data + (1 - keep) * now.data
    assert not tape
    return dict(generator.named_parameters()), dict(average.named_parameters()), path_mean


@pytest.mark.parametrize(
    ("nets", "shape", "layers"), [(own_nets, (2, 2, 2), 3), (library_nets, (1, 16, 16), 6)]
)
def test_a_whole_cycle_equals_a_plain_loop(nets, shape, layers):
    parts, batches = [net.double() for net in nets()], randn(17, 4, *shape)
    options = {"gamma": 3.0, "num_layers": layers, "style_size": 4, "ema": fg.Ema(4, 0.5), **adams()}
    states, tape = taped(partial(fg.recipes.stylegan2, *parts, (3,), **options), batches)

    def replay(*args, **kwargs):
        return tape.popleft()

    with mock.patch.multiple(torch, randn=replay, randn_like=replay):
        params, average, path_mean = plain_cycle(*parts, batches, tape, layers)
    assert_matches(states, critic=parts[2])
    for state in states:
        assert_trees_close(
            (state.params["generator"], state.ema["generator"]["params"]), (params, average), atol=1e-9
        )
        assert_trees_close(state.ema["generator"]["buffers"], state.buffers["generator"], atol=0)
        assert state.variables["path_mean"].item() == pytest.approx(path_mean, rel=1e-9)


@pytest.mark.parametrize("per_sample", [False, True])
def test_path_lengths_equal_the_explicit_jacobian(per_sample):
    synthesis = nn.Sequential(nn.Flatten(), mlp(12, 6, 12), nn.Unflatten(1, (2, 2, 3)))
    latents, noise = randn(5, 3, 4), randn(5, 2, 2, 3)
    jacobian = torch.autograd.functional.jacobian(synthesis, latents)
    projected = torch.einsum("nchwnls,nchw->nls", jacobian, noise) / 6**0.5
    lengths = fg.penalties.path_lengths(synthesis, latents, noise, per_sample=per_sample)
    assert_trees_close(lengths, projected.square().sum(2).mean(1).sqrt(), atol=1e-12)


class NoHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        assert not reads, f"{op} waits for the device"
        return op(*args, **(kwargs or {}))


def test_a_cycle_reads_nothing_back_and_compiles_only_once(compile):
    parts = [net.float() for net in own_nets()]
    augment = fg.recipes.Augment(target=0.6, kinds=("flip",))
    options = {"num_layers": 3, "style_size": 4, "augment": augment, "precision": "fp16", "compile": compile}
    game, batches = fg.recipes.stylegan2(*parts, (3,), **options), torch.randn(16, 4, 2, 2, 2)
    state, _ = train(game, batches[:1])
    state = game.set(state, critic_lr=1e-3, path_weight=1.0)
    with max_compiles(0), NoHostReads(), mock.patch.multiple(torch.Tensor, tolist=None, cpu=None):
        state, _ = train(game, batches, state)
    assert game.cycle == 16 and game.compiled == bool(compile)
    assert_finite(state)
    with pytest.raises(AssertionError, match="waits for the device"), NoHostReads():
        state.key.item()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.02), ("bf16", 0.1)])
def test_half_precision_follows_fp32(precision, tolerance):
    parts, batches = library_nets(), torch.randn(2, 4, 1, 16, 16)
    options = {"r1_every": 1, "path_every": 1, "compile": False}
    options |= {f"{player}_optimizer": fg.optim.sgd(1e-3) for player in ("generator", "critic")}
    _, exact = train(fg.recipes.stylegan2(*parts, (3,), **options), batches)
    state, info = train(fg.recipes.stylegan2(*parts, (3,), precision=precision, **options), batches)
    assert_finite(state)
    assert not any(scales["skipped"] for scales in state.scales.values())
    for name in ("generator/loss", "path_length/length", "critic/loss", "critic/r1"):
        assert 0 < abs(info[name] / exact[name] - 1) < tolerance, name


def test_the_path_length_batch_keeps_one_sample(compile):
    options = {"num_layers": 3, "style_size": 4, "per_sample": True, "compile": compile}
    _, info = train(fg.recipes.stylegan2(*own_nets(), (3,), **options), randn(1, 1, 2, 2, 2))
    assert info["path_length/length"] > 0
