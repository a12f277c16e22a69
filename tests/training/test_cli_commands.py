import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from training_kit import ENV, ROOT, contents, points, rows, stylegan2, train, wgan

import funcgan as fg
from funcgan.cli import main
from funcgan.training import _checkpoint

TINY = ["--no-compile", "--device", "cpu", "--width", 4, "--batch-size", 8]


def refused(capsys, args, command=main):
    capsys.readouterr()
    with pytest.raises(SystemExit) as ending:
        command(args)
    assert ending.value.code == 1
    return capsys.readouterr().err


def test_a_table_from_training_to_export(tmp_path, capsys):
    values = np.random.RandomState(0).rand(40, 3) + np.array([1000, 0, -50])
    lines = [
        ";".join([*(f"{v:.2f}".replace(".", ",") for v in row), "ab"[i % 2]]) for i, row in enumerate(values)
    ]
    table, out = tmp_path / "plants.csv", tmp_path / "run"
    table.write_text("\n".join(["höhe;width;depth;kind", *lines]), encoding="utf-8")
    main(
        [
            "train",
            "gan",
            *TINY,
            "--data",
            table,
            "--label",
            "kind",
            "--conditional",
            "--steps",
            3,
            "--out",
            out,
        ]
    )
    main(["sample", out, "--count", 30])
    for name in ("samples.csv", "generated.csv"):
        found = fg.data.load(out / name, label="label")
        assert found.columns == ("höhe", "width", "depth") and found.classes == ("a", "b")
        assert abs(found.values - values.mean(0)).max() < 2
    main(["evaluate", out])
    figures = json.loads((out / "evaluation.json").read_text())
    assert figures["real"] == "training data" and figures["real_samples"] == 40
    main(["export", out])
    facts = json.loads((out / "export/generator.json").read_text())
    assert facts["ema"] and facts["data"]["columns"] == ["höhe", "width", "depth"]
    stored = load_file(out / "checkpoint.safetensors")
    for name, tensor in load_file(out / "export/generator.safetensors").items():
        assert torch.equal(tensor, stored[f"ema/generator/params/{name}"])
    table.rename(tmp_path / "moved.csv")
    assert "Give --data" in refused(capsys, ["evaluate", out])
    main(["evaluate", out, "--data", tmp_path / "moved.csv"])
    assert json.loads((out / "evaluation.json").read_text()) == figures


@pytest.mark.filterwarnings("ignore::funcgan.errors.FuncganWarning")
def test_images_are_sampled_and_evaluated_on_their_test_split(tmp_path, capsys):
    pixels = np.random.RandomState(0).randint(0, 256, (20, 20, 24, 3), np.uint8)
    np.savez(tmp_path / "set.npz", x_train=pixels[:12], x_test=pixels[12:])
    out = tmp_path / "run"
    main(
        [
            "train",
            "wgan-gp",
            *TINY,
            "--data",
            tmp_path / "set.npz",
            "--size",
            "16x20",
            "--steps",
            1,
            "--out",
            out,
        ]
    )
    main(["sample", out, "--count", 3, "--out", tmp_path / "singles"])
    assert [Image.open(path).size for path in (tmp_path / "singles").iterdir()] == [(20, 16)] * 3
    main(["sample", out])
    assert np.array_equal(Image.open(out / "generated.png"), Image.open(out / "samples.png"))
    assert ".png" in refused(capsys, ["sample", out, "--out", tmp_path / "samples.csv"])
    main(["evaluate", out])
    figures = json.loads((out / "evaluation.json").read_text())
    assert (figures["real"], figures["real_samples"], figures["fake_samples"]) == ("test split", 8, 8)


def test_a_style_generator_is_rebuilt_and_an_own_one_is_explained(tmp_path, capsys):
    game = stylegan2()
    state = train(game, tmp_path / "style", 1, fg.data.Batches(points(8, (1, 16, 16)), 4))
    main(
        [
            "sample",
            tmp_path / "style",
            "--count",
            5,
            "--seed",
            3,
            "--out",
            tmp_path / "x.npy",
            "--device",
            "cpu",
        ]
    )
    assert np.array_equal(np.load(tmp_path / "x.npy"), game.sample(state, 5, seed=3))
    own = type("Own", (nn.Linear,), {})
    train(fg.recipes.gan(own(3, 2), nn.Linear(2, 1), (3,), compile=False), tmp_path / "own", 1)
    assert "funcgan.export(game" in refused(capsys, ["export", tmp_path / "own"])


def test_extending_keeps_schedules_and_changed_flags_are_refused(tmp_path, capsys):
    args = ["train", "r3gan", *TINY, "--data", "ring", "--log-every", 1, "--out", tmp_path / "a"]
    main([*args, "--steps", 2])
    before = contents(tmp_path)
    assert "settings.gamma was 0.5" in refused(capsys, [*args, "--steps", 4, "--gamma", 2])
    assert contents(tmp_path) == before
    main([*args, "--steps", 4])
    assert [row["step"] for row in rows(tmp_path / "a")] == [1, 2, 3, 4]
    main([*args, "--steps", 1, "--lr", 0, "--init-from", tmp_path / "a", "--out", tmp_path / "b"])
    old, new = (load_file(tmp_path / name / "checkpoint.safetensors") for name in "ab")
    assert all(torch.equal(old[name], new[name]) for name in old if name.startswith("params/"))
    assert new["optimizers/critic/count"] == 1


def test_a_run_resumes_with_its_flags_from_any_working_folder(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", points(20, (1, 6, 6)).numpy())
    monkeypatch.chdir(tmp_path)
    flags = ["train", "gan", *TINY, "--data", "x.npy", "--size", "4x5", "--value-range", -1, 1, "--no-ema"]
    flags += ["--loss", "hinge", "--seed", 3, "--accumulate", 2, "--log-every", 2, "--steps", 5]
    main([*flags, "--out", "whole"])
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        step = fg.Game.step
        patch.setattr(fg.Game, "step", lambda *a: signal.raise_signal(signal.SIGINT) or step(*a))
        main([*flags, "--out", "parts"])
    assert not (tmp_path / "parts/summary.json").exists()
    monkeypatch.chdir(tmp_path / "parts")
    main(["train", "gan", "--out", "."])
    assert rows(".") == rows("../whole")
    torch.testing.assert_close(*(load_file(f"{out}/checkpoint.safetensors") for out in (".", "../whole")))


def forget_flags(out):
    """Leaves the record as version 0.1.0 wrote it."""
    path, step, run, _ = checkpoint = _checkpoint.read(out)
    del run["notes"]["flags"], run["notes"]["data"]
    _checkpoint.write(path, checkpoint.restore(wgan().init()).replace(step=step), run)


@pytest.mark.parametrize("remembers", [True, False])
def test_new_defaults_and_new_flags_apply_to_new_runs_only(tmp_path, capsys, remembers):
    seen = {}

    def body(run, **own):
        seen.update(vars(run), **own)
        run.fit(wgan(), fg.data.Batches(run.load(), run.batch_size))

    @fg.cli.command(data="ring", steps=2, batch_size=4, log_every=7)
    def old(run, path: Path = Path("a"), width: int | None = None, clip: float = math.inf):
        body(run, path=path, width=width, clip=clip)

    @fg.cli.command(data="grid", steps=3, log_every=9, earlier_defaults={"ema": False, "log_every": 7})
    def new(run, path: Path = Path("b"), width: int | None = 5, clip: float = math.inf, ema: bool = True):
        body(run, path=path, width=width, clip=clip, ema=ema)

    old(["--out", tmp_path / "old"])
    if not remembers:
        forget_flags(tmp_path / "old")
    began = {"data": "ring", "batch_size": 4, "log_every": 7, "path": Path("a"), "width": None, "horizon": 2}
    for extra, steps in (([], 2), (["--steps", 4], 4), ([], 4)):
        new(["--out", tmp_path / "old", *extra])
        assert seen.items() >= (began | {"steps": steps, "ema": False, "clip": math.inf}).items()
    assert "settings.ema" in refused(capsys, ["--out", tmp_path / "old", "--ema"], new)
    assert "settings.width" in refused(capsys, ["--out", tmp_path / "old", "--width", 5], new)
    new(["--out", tmp_path / "new"])
    assert seen.items() >= {"data": "grid", "steps": 3, "log_every": 9, "width": 5, "ema": True}.items()


def test_a_script_with_stages_a_horizon_and_a_summary(tmp_path, monkeypatch, capsys):
    seen = []

    @fg.cli.command(steps=2, compile=False, device="cpu")
    def script(run: fg.cli.Run, note: str = "a") -> None:
        seen.append((run.steps, run.horizon, torch.rand(()).item(), run.device, run.is_first))
        batches = fg.data.Batches(points(), run.batch_size)
        run.fit(wgan(**run.game_options), batches, steps=1, stage="first")
        state = run.fit(wgan(**run.game_options), batches, stage="second")
        run.summarize(**{note: torch.tensor(0.5)})
        run.summarize(reached=state.step)

    monkeypatch.chdir(tmp_path)
    script([])
    script(["--steps", "3"])
    assert seen == [(steps, 2, seen[0][2], torch.device("cpu"), True) for steps in (2, 3)]
    assert json.loads((tmp_path / "runs/test_cli_commands/summary.json").read_text()) == {
        "a": 0.5,
        "reached": 3,
    }
    assert "a: 0.5" in capsys.readouterr().out
    assert "settings.note" in refused(capsys, ["--note", "b"], script)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["train"], "Name a recipe"),
        (["train", "wgan"], "'wgan-gp'"),
        (["train", "wgan-gp", "--data", "missing"], "missing does not exist"),
        (["train", "wgan-gp", "--size", "big"], "--size"),
        (["train", "wgan-gp", "--device", "tpu"], "Unknown device"),
        (["train", "gan", "--data", "swissroll", "--conditional"], "no labels"),
        (["sample", "missing"], "no checkpoint"),
    ],
)
def test_bad_input_is_a_message(tmp_path, monkeypatch, capsys, args, message):
    monkeypatch.chdir(tmp_path)
    assert message in refused(capsys, args)
    assert not list(tmp_path.iterdir())


def test_every_script_with_a_command_is_a_recipe_with_the_shared_flags(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    main(["train", "--help"])
    listing = capsys.readouterr().out
    for path in (ROOT / "examples").glob("[!_]*.py"):
        if "@fg.cli.command" not in path.read_text(encoding="utf-8"):
            assert f" {path.stem.replace('_', '-')} " not in listing
            continue
        assert path.stem.replace("_", "-") in listing
        main(["train", path.stem, "--help"])
        text = capsys.readouterr().out
        for flag in ("data", "steps", "batch-size", "seed", "out", "device", "precision", "no-compile"):
            assert f"--{flag}" in text


def test_typer_waits_for_the_cli_and_a_script_ends_without_a_traceback(tmp_path):
    code = "import funcgan, runpy, sys; print('typer' in sys.modules); "
    code += "runpy.run_path(sys.argv.pop(1), None, '__main__')"
    command = [sys.executable, "-c", code, ROOT / "examples/wgan_gp.py", "--data", "missing"]
    ran = subprocess.run(command, env=ENV, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert (ran.returncode, ran.stdout) == (1, "False\n")
    assert ran.stderr.startswith("Error: missing does not exist")
