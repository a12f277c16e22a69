"""The vocoder example, on a few eager steps."""

import io
import json
import math
import zipfile

import numpy as np
import pytest
import torch
from scipy.io import wavfile

import funcgan as fg
from examples import vocoder


def test_the_vocoder_trains_on_a_zip_of_mixed_wavs_and_scores_the_held_out_one(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate) / 2

    files = {
        "train/stereo.WAV": (16000, np.stack([tone(16000) * 2**15] * 2, 1).astype(np.int16)),
        "train/bytes.wav": (8000, (tone(8000) * 128 + 128).round().astype(np.uint8)),
        "test/floats.wav": (44100, tone(44100).astype(np.float32)),
    }
    with zipfile.ZipFile(tmp_path / "sounds.zip", "w") as archive:
        archive.writestr("__MACOSX/._stereo.WAV", "not a sound")
        for name, (rate, values) in files.items():
            wavfile.write(content := io.BytesIO(), rate, values)
            archive.writestr(name, content.getvalue())
    sounds = vocoder.read_sounds(tmp_path / "sounds.zip")
    assert sounds.keys() == files.keys()
    assert all(np.allclose(x[50:-50], tone(8000)[50:-50], atol=0.01) for x in sounds.values())

    out = tmp_path / "run"
    small = ["--no-compile", "--batch-size", "2", "--steps", "2", "--critic-start", "1", "--width", "8"]
    vocoder.main(["--data", str(tmp_path / "sounds.zip"), "--out", str(out), *small])
    row = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    summary = json.loads((out / "summary.json").read_text())
    assert row["generator/feature"] > 0 and summary["griffin_lim_mel_error"] < summary["vocoder_mel_error"]
    assert np.array_equal(wavfile.read(out / "original.wav")[1], sounds["test/floats.wav"])

    (tmp_path / "cut.wav").write_bytes(b"RIFF")
    with pytest.raises(fg.errors.InputError, match=r"Cannot read cut\.wav"):
        vocoder.read_sounds(tmp_path)


def test_the_vocoders_waves_are_the_inverse_transform():
    sound = vocoder.synthetic_sounds(1)["000.wav"]
    spectra = vocoder.spectrum(sound[None])[0, :, 30]
    frame = torch.cat([spectra.real, spectra.imag]) @ vocoder.Vocoder(8).waves
    spectra[[0, -1]] *= 2  # The product counts the first and last bin twice, as it does the others.
    torch.testing.assert_close(frame, torch.fft.irfft(spectra) * torch.hann_window(256) / 1.5)
    assert math.isfinite(vocoder.mel_error(torch.zeros(1, 9), sound[None, :9]))
