"""Losses, penalties and Jacobian norms on their own, with live modules."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from engine.plain import F64, between, input_gradient, mlp, randn, slopes
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import funcgan as fg
from funcgan import jacobians, losses, penalties
from funcgan.errors import InputError
from funcgan.testing import assert_finite, assert_shape, assert_trees_close

both_forms = pytest.mark.parametrize("per_sample", [False, True])


def bce(scores, label):
    return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))


LOSSES = {
    "wasserstein": lambda r, f: (f.mean() - r.mean(), -f.mean()),
    "non_saturating": lambda r, f: (bce(r, 1) + bce(f, 0), bce(f, 1)),
    "minimax": lambda r, f: (bce(r, 1) + bce(f, 0), -bce(f, 0)),
    "hinge": lambda r, f: (-(r - 1).clamp(max=0).mean() - (-1 - f).clamp(max=0).mean(), -f.mean()),
    "least_squares": lambda r, f: (
        F.mse_loss(r, r**0) / 2 + F.mse_loss(f, f * 0) / 2,
        F.mse_loss(f, f**0) / 2,
    ),
    "relativistic": lambda r, f: (bce(r - f, 1), bce(f - r, 1)),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("size", [1, 30, 1000])
def test_losses(name, size):
    loss, real, fake = getattr(losses, name), randn(9, 1) * size, randn(9, 1) * size
    found = loss.critic(real, fake), loss.generator(real if loss.paired else None, fake)
    assert_trees_close(found, LOSSES[name](real, fake), rtol=1e-12)


def conv(*tail, kernel):
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Conv2d(3, 1, kernel), *tail)


CRITICS = {
    "scalar samples": (lambda: nn.Sequential(nn.Unflatten(0, (-1, 1)), mlp(1, 3, 1)), ()),
    "(N,)": (lambda: nn.Sequential(mlp(3, 4, 1), nn.Flatten(0)), (3,)),
    "(N, 1)": (lambda: nn.Sequential(nn.Flatten(), mlp(12, 4, 1)), (1, 2, 3, 2)),
    "(N, 1, 1, 1)": (lambda: conv(kernel=3), (2, 4, 4)),
    "patches": (lambda: conv(kernel=2), (2, 4, 4)),
    "in place": (lambda: nn.Sequential(nn.LeakyReLU(0.2, True), mlp(3, 4, 1)), (3,)),
}


def parameter_gradients(value, module):
    return torch.autograd.grad(value, list(module.parameters()), materialize_grads=True)


@both_forms
@pytest.mark.parametrize("kind", ["two_sided", "one_sided", "r1", "r2", "dragan"])
@pytest.mark.parametrize("name", CRITICS)
def test_a_penalty_and_its_gradient_equal_plain_autograd(name, kind, per_sample):
    make, shape = CRITICS[name]
    critic, (real, fake), mix = make().double(), randn(2, 6, *shape), torch.rand(6, dtype=F64)
    list(critic.parameters())[-2].data /= slopes(critic, between(real, fake, mix)).mean().item()
    if kind in ("r1", "r2"):
        found = getattr(penalties, kind)(critic, real, per_sample=per_sample)
        expected = slopes(critic, real).square().mean()
    elif kind == "dragan":
        noise = torch.rand_like(real)
        found = penalties.dragan(critic, real, noise, mix, per_sample=per_sample)
        expected = (
            (slopes(critic, between(real, real + real.std(correction=0) * noise / 2, mix)) - 1)
            .square()
            .mean()
        )
    else:
        options = {"one_sided": kind == "one_sided", "per_sample": per_sample}
        found = penalties.gradient_penalty(critic, real, fake, mix, **options)
        excess = slopes(critic, between(real, fake, mix)) - 1
        expected = (excess[excess > 0] if kind == "one_sided" else excess).square().sum() / 6
    assert expected > 0
    assert_trees_close(
        *[(value, parameter_gradients(value, critic)) for value in (found, expected)], atol=1e-12
    )


@both_forms
@given(shape=st.lists(st.integers(1, 3), min_size=1, max_size=4), count=st.integers(1, 4))
def test_a_linear_critics_slope_is_its_weight_norm(shape, count, per_sample):
    critic = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 1)).double()
    real, fake = randn(2, count, *shape)
    found = penalties.gradient_penalty(critic, real, fake, torch.rand(count), per_sample=per_sample)
    assert_trees_close(found, (critic[1].weight.norm() - 1) ** 2, atol=1e-12)


@both_forms
@given(power=st.integers(-12, 12))
def test_a_scale_changes_nothing(power, per_sample):
    critic, real = mlp(3, 4, 1), randn(4, 3)
    found = penalties.r1(critic, real, scale=2.0**power, per_sample=per_sample)
    assert_trees_close(found, slopes(critic, real).square().mean(), rtol=1e-12)


@both_forms
def test_a_zero_gradient_is_finite(per_sample):
    critic = mlp(3, 4, 1)
    nn.init.zeros_(critic[2].weight)
    value = penalties.gradient_penalty(critic, *randn(2, 4, 3), torch.rand(4), per_sample=per_sample)
    assert value == 1
    assert_finite(parameter_gradients(value, critic))


def test_with_batch_norm_the_summed_form_is_plain_autograd_and_the_other_refuses():
    critic, real = mlp(3, 4, 1, norm=True), randn(5, 3)
    twin = copy.deepcopy(critic)
    found, expected = penalties.r1(critic, real), slopes(twin, real).square().mean()
    assert_trees_close(parameter_gradients(found, critic), parameter_gradients(expected, twin), atol=1e-12)
    assert_trees_close(critic.state_dict(), twin.state_dict(), atol=0)
    with pytest.raises(InputError, match=r"'1' \(BatchNorm1d\).*mixes samples.*per_sample=False"):
        penalties.r1(critic, real, per_sample=True)
    assert_trees_close(critic.state_dict(), twin.state_dict(), atol=0)
    assert_trees_close(penalties.r1(critic.eval(), real, per_sample=True), penalties.r1(critic, real))


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@both_forms
def test_a_live_spectral_norm_advances_once(wrap, per_sample):
    critic, real = nn.Sequential(wrap(nn.Linear(3, 4)), mlp(4, 3, 1)).double(), randn(5, 3)
    twin = copy.deepcopy(critic)
    found = critic(real).sum() + penalties.r1(critic, real, per_sample=per_sample)
    expected = twin(real).sum() + slopes(twin, real).square().mean()
    assert_trees_close(parameter_gradients(found, critic), parameter_gradients(expected, twin), atol=1e-12)
    assert_trees_close(critic.state_dict(), twin.state_dict(), atol=1e-14)


@both_forms
def test_tree_inputs_share_one_norm_and_history_is_kept(per_sample):
    critic, generator, real = mlp(3, 4, 1), mlp(2, 3), randn(5, 2)
    fake = generator(real)
    parts = {"a": fake[:, :1], "b": fake[:, 1:]}
    found = penalties.r2(lambda x: critic(torch.cat([x["a"], x["b"]], 1)), parts, per_sample=per_sample)
    expected = torch.autograd.grad(critic(fake).sum(), fake, create_graph=True)[0].square().sum() / 5
    assert_trees_close(
        *[torch.autograd.grad(v, generator[0].weight, retain_graph=True) for v in (found, expected)]
    )


@both_forms
def test_a_penalty_of_a_stateless_model_under_func_grad(per_sample):
    critic, real = mlp(3, 4, 1), randn(5, 3)
    model = fg.Model(critic)
    params, buffers = model.init()

    def penalty(params):
        return penalties.r1(lambda x: model.apply(params, buffers, x)[0], real, per_sample=per_sample)

    expected = parameter_gradients(slopes(critic, real).square().mean(), critic)
    assert_trees_close(tuple(torch.func.grad(penalty)(params).values()), expected, atol=1e-12)


@both_forms
def test_under_no_grad_a_penalty_is_a_plain_value(per_sample):
    critic, real = mlp(3, 4, 1), randn(5, 3)
    with torch.no_grad():
        scores, gradients = jacobians.scores_and_gradients(critic, real, per_sample=per_sample)
    assert not scores.requires_grad and not gradients.requires_grad
    assert_trees_close((scores, gradients), (critic(real), input_gradient(critic, real)))


def test_jacobian_norms_exact_and_projected():
    net, inputs = mlp(3, 4, 5), randn(4, 3)
    expected = torch.stack(
        [torch.autograd.functional.jacobian(net, x, create_graph=True).norm() for x in inputs]
    )
    found = jacobians.jacobian_norms(net, inputs)
    assert_trees_close(*[(v, parameter_gradients(v.sum(), net)) for v in (found, expected)], atol=1e-12)
    estimate = jacobians.jacobian_norms(net, inputs, key=fg.random.key(0), projections=4000)
    assert_trees_close(estimate, expected, rtol=0.04)


def test_per_sample_parameter_gradients():
    weight, inputs = randn(3), randn(5, 3)
    found = jacobians.parameter_gradients(lambda p, x: (x @ p["w"]).square().sum(), {"w": weight}, inputs)
    assert_shape(found, (5, 3))
    assert_trees_close(found["w"], 2 * (inputs @ weight)[:, None] * inputs)


@both_forms
@pytest.mark.parametrize(
    ("critic", "real", "message"),
    [
        (lambda x: x.sum(), randn(4, 3), "without reducing"),
        (lambda x: (x, x), randn(4, 3), r"funcgan\.pick"),
        (lambda x: x.detach(), randn(4, 3), "do not depend"),
        (torch.sin, randn(0, 3), "at least one sample"),
        (torch.sin, torch.ones(4, 3, dtype=torch.uint8), "floating-point"),
    ],
)
def test_unusable_critics_and_inputs(critic, real, message, per_sample):
    if per_sample and message == "without reducing":
        assert_trees_close(penalties.r1(critic, real, per_sample=True), torch.tensor(3.0, dtype=F64))
        return
    with pytest.raises(InputError, match=message):
        penalties.r1(critic, real, per_sample=per_sample)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: penalties.gradient_penalty(torch.sin, randn(4, 3), randn(5, 3), randn(4)), "must match"),
        (
            lambda: penalties.gradient_penalty(torch.sin, randn(4, 3), randn(4, 3), randn(4, 1)),
            r"shape \(4,\)",
        ),
        (lambda: penalties.dragan(torch.sin, randn(4, 3), randn(4), randn(4)), "must match"),
        (lambda: penalties.path_lengths(torch.sin, randn(4, 3), randn(4, 3)), "layer axis"),
        (lambda: penalties.path_lengths(torch.sin, randn(4, 3, 2), randn(4, 3)), "must match"),
        (lambda: losses.relativistic.critic(randn(4), randn(4, 1)), "one size"),
    ],
)
def test_shapes_that_do_not_match(call, message):
    with pytest.raises(InputError, match=message):
        call()
