"""Noise schedules, the sampler and the small nets, against closed forms."""

import itertools
import sys

import pytest
import torch
from torch import nn

import funcgan as fg
from funcgan.diffusion import NoiseSchedule
from funcgan.errors import InputError


@pytest.mark.parametrize("options", [{"shift": 3.0}, {"alphas_cumprod": [0.9, 0.5, 0.1]}])
def test_each_prediction_converts_to_each_other(options):
    clean, noise = torch.randn(2, 3, 4, dtype=torch.float64)
    levels = torch.tensor([0.3, 0.6, 0.9], dtype=torch.float64)
    if "shift" in options:
        sigma = (3 * levels / (1 + 2 * levels))[:, None]
        alpha = 1 - sigma
    else:
        alpha = torch.tensor(options["alphas_cumprod"], dtype=torch.float64)[:, None].sqrt()
        sigma = (1 - alpha**2).sqrt()
    kinds = {"clean": clean, "noise": noise, "flow": noise - clean, "velocity": alpha * noise - sigma * clean}
    for given, wanted in itertools.product(kinds, kinds):
        schedule = NoiseSchedule(given, **options)
        noisy = schedule.noised(clean, noise, levels)
        torch.testing.assert_close(noisy, alpha * clean + sigma * noise)
        torch.testing.assert_close(schedule.target(clean, noise, levels), kinds[given])
        torch.testing.assert_close(schedule.convert(kinds[given], noisy, levels, wanted), kinds[wanted])


class Gaussian(nn.Module):
    """The exact flow for data that is normal, with the label as its mean and a deviation of 0.5."""

    def forward(self, noisy, t, mean):
        t, mean = t[:, None], mean[:, None]
        return (t - (1 - t) / 4) / (t**2 + (1 - t) ** 2 / 4) * (noisy - (1 - t) * mean) - mean


def test_the_sampler_follows_the_flow_and_guidance_extrapolates():
    noise, labels, flow = torch.randn(5, 3), torch.full((5,), 2), NoiseSchedule()
    many = fg.nets.Sampler(Gaussian(), flow, 200)
    torch.testing.assert_close(many(noise, labels), 2 + noise / 2, atol=0.02, rtol=0)
    guided = fg.nets.Sampler(Gaussian(), flow, 200, guidance=3.0, null_class=1)
    torch.testing.assert_close(guided(noise, labels), many(noise, labels + 2))
    with pytest.raises(InputError, match="Guidance needs"):
        guided(noise)


@pytest.mark.parametrize("shape", [(1, 4, 4), (1, 28, 28), (3, 17, 30), (3, 64, 64)])
def test_the_denoiser_and_its_heads_take_any_size(shape):
    net, inputs = fg.nets.Denoiser(shape, width=2, classes=3), (torch.rand(2), torch.tensor([0, 3]))
    noisy = torch.randn(2, *shape)
    assert net(noisy, *inputs).shape == noisy.shape
    features = [*fg.nets.Features(net, net.feature_layers)(noisy, *inputs), torch.randn(2, 5, 3)]
    heads = fg.nets.FeatureHeads([x.shape[1:] for x in features], width=2)
    assert heads(features).shape == (2, len(features))
    with pytest.raises(InputError, match=r"Use FeatureHeads\(\[\(5, 3\)\]\)"):
        heads(features[-1:])


def test_the_denoiser_estimates_pixels_within_their_range():
    net, levels = fg.nets.Denoiser((1, 8, 8), width=2), torch.tensor([0.0, 0.01, 0.5, 1.0])
    noisy = NoiseSchedule().noised(torch.rand(4, 1, 8, 8) * 2 - 1, torch.randn(4, 1, 8, 8), levels)
    for offset, pixel in ((1e3, -1.0), (-1e3, 1.0)):
        net.pixels.bias.data[0] = offset
        clean = NoiseSchedule().denoise(net, noisy, levels)
        torch.testing.assert_close(clean[0], noisy[0])
        torch.testing.assert_close(clean[1:], torch.full_like(clean[1:], pixel), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("level", "other", "leak"), [(1.0, 1e3, 0.03), (0.9, 1e3, 0), (1.0, 0.0, 0)])
def test_only_a_student_whose_every_pixel_is_saturated_gets_a_gradient_to_recover_by(level, other, leak):
    net = fg.nets.Denoiser((2, 8, 8), width=2)
    net.pixels.bias.data[:2] = torch.tensor([1e3, other])
    NoiseSchedule().denoise(net, torch.randn(4, 2, 8, 8), torch.full((4,), level))[:, 0].mean().backward()
    assert net.pixels.bias.grad[0].item() == pytest.approx(-leak / 1.15, abs=1e-6)


def test_bad_input_is_a_message(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="must fall"):
        NoiseSchedule("noise", alphas_cumprod=[0.0001, 0.02])
    with pytest.raises(InputError, match="no folder"):
        fg.diffusion.load(tmp_path / "missing")
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(InputError, match=r'pip install ".\[diffusers\]"'):
        fg.diffusion.load(tmp_path)
