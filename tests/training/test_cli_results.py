"""Using a run: chosen samples, nets and features of the user's own, ONNX and FID."""

import csv
import importlib
import json
import runpy
import sys
import tracemalloc
import types

import numpy as np
import pytest
import torch
from PIL import Image
from training_kit import points, stylegan2, train, wgan

import funcgan as fg
from funcgan.cli import main
from funcgan.errors import InputError

SCRIPT = """
import torch
from torch import nn

class Own(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer, self.shift = nn.Linear(3, width), nn.Embedding(3, width)

    def forward(self, noise, labels):
        return self.layer(noise) + self.shift(labels)

def features():
    def doubled(rows):
        return rows * 2
    return doubled

if __name__ == "__main__":
    raise SystemExit("The script's own training must not start.")
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A run of a linear generator, whose samples give its latents away."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "nets.py").write_text(SCRIPT)
    generator = runpy.run_path(str(folder / "nets.py"))["Own"](3)
    game = fg.recipes.gan(
        generator, fg.nets.default_pair((3,), 3, width=4, classes=3)[1], (3,), classes=3, compile=False
    )
    data = fg.data.Batches((points(60, (3,)), torch.arange(60) % 3), 8, labels=True)
    state = train(game, folder / "run", 8, data, settings={"width": 3}, keep=2)
    return game, state, folder / "run", ["--script", f"{folder / 'nets.py'}:Own"]


def sampled(run, out, *flags):
    main(["sample", run, "--device", "cpu", "--out", out / "x.npy", *flags])
    return torch.from_numpy(np.load(out / "x.npy")).float()


def test_chunks_join_up_and_a_snapshot_can_be_picked(own, tmp_path):
    game, state, run, script = own
    torch.testing.assert_close(sampled(run, tmp_path, *script, "--count", 700), game.sample(state, 700))
    earlier = fg.load_checkpoint(run, state, snapshot=6)
    torch.testing.assert_close(sampled(run, tmp_path, *script, "--snapshot", 6), game.sample(earlier, 1000))
    latents, key = fg.Latents((2,), clusters=5), fg.random.key(0)
    assert torch.equal(latents.draw(key, 20, start=9), latents.draw(key, 29)[9:])


def test_class_truncation_and_interpolation(own, tmp_path):
    game, state, run, script = own
    flags = [*script, "--class", 2, "--count", 300]
    centre = game.module(state, "generator")(torch.zeros(1, 3), torch.tensor([2])).detach()
    plain = sampled(run, tmp_path, *flags) - centre
    torch.testing.assert_close(plain[2::3] + centre, game.sample(state, 300)[2::3])
    torch.testing.assert_close(sampled(run, tmp_path, *flags, "--truncation", 0.5) - centre, plain / 2)
    paths = (sampled(run, tmp_path, *flags, "--interpolate", 3) - centre).view(100, 3, 3)
    torch.testing.assert_close(paths[:, ::2].flatten(0, 1), plain[:200])
    torch.testing.assert_close(paths[:, 1], (paths[:, 0] + paths[:, 2]) * 0.5**0.5)
    main(["sample", run, *flags, "--out", tmp_path / "x.csv"])
    with open(tmp_path / "x.csv", encoding="utf-8-sig") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["2"] * 300


@pytest.mark.parametrize("name", ["x.npy", "x.csv"])
def test_memory_does_not_grow_with_the_count(own, tmp_path, name):
    peaks = []
    for count in (1, 1000, 16_000):
        tracemalloc.start()
        main(["sample", own[2], *own[3], "--count", count, "--out", tmp_path / name])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 15_000 * 3 * 8 / 2  # Half of what the further rows take.


@pytest.fixture(scope="module")
def styled(tmp_path_factory):
    game, run = stylegan2(), tmp_path_factory.mktemp("styled")
    return game, train(game, run, 2, fg.data.Batches(points(8, (1, 16, 16)), 4)), run


def test_a_style_generator_truncates_its_styles(styled, tmp_path):
    game, state, run = styled
    model = fg.Model(game.module(state, "generator", ema=True))
    latent_key, noise_key = fg.random.split(fg.random.key(0))
    latents = game.latents.draw(latent_key, 4)
    expected, _ = model.apply(*model.init(), latents, truncation=0.5, key=noise_key, training=False)
    torch.testing.assert_close(sampled(run, tmp_path, "--truncation", 0.5, "--count", 4), expected)
    main(["sample", run, "--interpolate", 5])
    assert Image.open(run / "generated.png").size == (5 * 66, 8 * 66)


@pytest.mark.filterwarnings("ignore::funcgan.errors.FuncganWarning")
def test_real_images_take_the_size_of_a_run_that_does_not_know_its_data(styled):
    main(["evaluate", styled[2], "--data", "digits", "--count", 8])  # They have 8 px, and the samples 16.
    assert json.loads((styled[2] / "evaluation.json").read_text())["real_samples"] == 8


def test_own_nets_are_evaluated_in_own_features_and_exported(own, tmp_path):
    game, state, run, script = own
    fg.data.write_table(tmp_path / "real.csv", dict(zip("abc", points(60, (3,)).T, strict=True)))
    figures = []
    for features in ("default", script[1].removesuffix(":Own")):
        main(
            [
                "evaluate",
                run,
                *script,
                "--data",
                tmp_path / "real.csv",
                "--features",
                features,
                "--snapshot",
                6,
            ]
        )
        figures.append(json.loads((run / "evaluation.json").read_text()))
    assert (figures[1]["features"], figures[1]["step"]) == ("doubled", 6) and "fid" not in figures[1]
    assert figures[1]["frechet_distance"] == pytest.approx(4 * figures[0]["frechet_distance"])
    main(["export", run, *script])
    inputs = game.latents.inputs(fg.random.key(1), 5)
    exported = torch.export.load(run / "export/generator.pt2").module()
    torch.testing.assert_close(exported(*inputs), game.module(state, "generator")(*inputs))


def test_what_cannot_be_sampled_is_named(own, capsys):
    _, _, run, (_, script) = own
    for flags, message in [
        ([], "--script FILE.py:NAME"),
        (["--script", "absent.py"], "no script"),
        (["--script", script.removesuffix(":Own")], "no module, class or function 'generator'"),
        (["--script", script, "--class", 3], "no class '3'"),
        (["--script", script, "--snapshot", "best"], "It has: 6, 8, last"),
    ]:
        with pytest.raises(SystemExit):
            main(["sample", run, *flags])
        assert message in capsys.readouterr().err
    assert not list(run.glob("generated.*"))


def test_onnx_equals_the_generator_at_any_batch_size(tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    game = wgan(4, (1, 16, 16), classes=3)
    state = train(game, tmp_path, 2, [(points(6, (1, 16, 16)), torch.arange(6) % 3)])
    main(["export", tmp_path, "--onnx"])
    session = runtime.InferenceSession(tmp_path / "export/generator.onnx", providers=["CPUExecutionProvider"])
    for count in (1, 7):
        latents, labels = game.latents.inputs(fg.random.key(1), count)
        (samples,) = session.run(["samples"], {"latents": latents.numpy(), "labels": labels.numpy()})
        expected = game.module(state, "generator").eval()(latents, labels)
        torch.testing.assert_close(torch.from_numpy(samples), expected)


def test_fid_is_the_frechet_distance_of_bytes_through_the_library(monkeypatch):
    """The Inception weights need a download, so a small net takes the place of torch-fidelity's."""

    class Small(torch.nn.Module):
        def __init__(self, name, features_list):
            super().__init__()
            assert features_list == ["2048"]

        def forward(self, images):
            assert images.dtype == torch.uint8 and images.shape[1] == 3
            return (images[:, 2].flatten(1).double(),)

    name = "torch_fidelity.feature_extractor_inceptionv3"
    monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(FeatureExtractorInceptionV3=Small))
    real, fake = torch.randint(0, 256, (2, 80, 1, 2, 2))
    figures = fg.metrics.compare(
        real / 127.5 - 1, fake / 127.5 - 1, fg.metrics.inception_features(device="cpu")
    )
    assert figures["fid"] == pytest.approx(
        fg.metrics.frechet_distance(real.flatten(1).double(), fake.flatten(1).double())
    )
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=r"\[fid\]"):
        fg.metrics.inception_features()


@pytest.mark.filterwarnings("ignore")
def test_the_lightning_example_resumes_exactly(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # seed_everything sets them.
        monkeypatch.setenv(name, "0")
    example = importlib.import_module("examples.in_lightning")
    saved = []
    for folder, epochs in (("parts", 1), ("parts", 2), ("whole", 2)):
        example.main(tmp_path / folder, epochs, compile=False)
        saved.append(torch.load(tmp_path / folder / "last.ckpt", weights_only=True))
    assert [checkpoint["global_step"] for checkpoint in saved] == [28, 56, 56]
    assert saved[1]["optimizer_states"][1]["state"][0]["step"] == 56
    torch.testing.assert_close(saved[1]["state_dict"], saved[2]["state_dict"], rtol=0, atol=0)
    assert not any(torch.equal(x, saved[1]["state_dict"][name]) for name, x in saved[0]["state_dict"].items())
