"""examples/cycada.py, on a few eager steps."""

import csv
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import funcgan as fg
from examples import cycada

SMALL = ("--steps", 2, "--classifier-steps", 40, "--translation-steps", 3, "--batch-size", 16, "--size", 8)


def train(out, *flags):
    cycada.main(["--out", out, "--no-compile", *SMALL, *flags])
    return json.loads((out / "summary.json").read_text())


def weights(folder, net=""):
    tensors = load_file(folder / "checkpoint.safetensors")
    chosen = [name for name in sorted(tensors) if name.startswith(("params", "buffers")) and net in name]
    return torch.cat([tensors[name].flatten() for name in chosen])


def test_the_test_split_is_scored_and_no_target_label_reaches_training(tmp_path):
    digits = fg.data.load("digits")
    images, labels = digits.batch(range(100)).numpy(), digits.labels[:100].numpy()
    summaries = {}
    for name, given in (("true", labels), ("wrong", (labels + 1) % 10)):
        splits = {"x_train": images[:60], "y_train": given[:60], "x_test": images[60:], "y_test": given[60:]}
        np.savez(tmp_path / f"{name}.npz", **splits)
        summaries[name] = train(tmp_path / name, "--target", tmp_path / f"{name}.npz")
    for figure in ("source_only", "pixels_only", "accuracy"):
        assert summaries["true"][figure] > 0.4 > summaries["wrong"][figure]
    for stage in ("source_only", "translation", "pixels_only", ""):
        assert torch.equal(weights(tmp_path / "true" / stage), weights(tmp_path / "wrong" / stage))
    with (tmp_path / "true" / "predictions.csv").open(encoding="utf-8-sig") as file:
        found = [int(row["class"]) for row in csv.DictReader(file)]
    assert summaries["true"]["accuracy"] == pytest.approx(np.mean(found == labels[60:]))
    assert (tmp_path / "true" / "translations.png").exists()


def test_a_source_without_labels_is_refused(tmp_path, capsys):
    np.save(tmp_path / "bare.npy", fg.data.load("digits").batch(range(20)).numpy())
    with pytest.raises(SystemExit):
        train(tmp_path / "run", "--source", tmp_path / "bare.npy")
    assert "The source needs labels" in capsys.readouterr().err
