"""The generator as files that need only torch, or an ONNX runtime."""

import dataclasses
import importlib.util
import io
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from funcgan import _files, random
from funcgan._engine.game import Game, runner_of
from funcgan._engine.state import State
from funcgan._files import JsonObject, PathLike
from funcgan._latents import Latents
from funcgan._modules.picking import pick
from funcgan.errors import FuncganWarning, InputError
from funcgan.training import _checkpoint


def export(game: Game, state: State, folder: PathLike, *, onnx: bool = False) -> None:
    """Writes the generator, or its moving average if one is kept, in eval mode and on the CPU.

    `generator.safetensors` is its state dict, `generator.pt2` a `torch.export` program for any batch size,
    and `generator.json` says what it takes.

    Args:
        game: A game with `latents` and a net named "generator".
        state: The state whose weights are written.
        folder: Where the files go. It is made if it is missing.
        onnx: Write `generator.onnx` too. It needs the `onnx` extra.
    """
    if game.latents is None or "generator" not in _checkpoint.checked(state).params:
        raise InputError(
            'To export, a game needs a net named "generator" and latents=funcgan.Latents(shape).'
        )
    ema = "generator" in state.ema
    module, selector = (
        game.module(state, "generator", ema=ema),
        runner_of(game).spec.nets["generator"].selector,
    )
    write(
        module, game.latents, Path(folder).expanduser(), {"step": state.step, "ema": ema}, selector, onnx=onnx
    )


def write(
    module: nn.Module, latents: Latents, folder: Path, facts: JsonObject, selector: Any, *, onnx: bool
) -> None:
    if onnx and importlib.util.find_spec("onnxscript") is None:
        raise InputError('ONNX needs onnxscript. In funcgan\'s folder run: pip install ".[onnx]"')
    with _files.writing(folder):
        (folder / "generator.onnx").unlink(missing_ok=True)  # An older one would not match the weights.
    module = module.cpu().eval().requires_grad_(False)
    _write_state_dict(module.state_dict(), folder)
    _files.write_json(folder / "generator.json", {"latents": dataclasses.asdict(latents), **facts})
    dtype = next(param.dtype for param in module.parameters() if param.is_floating_point())
    inputs = latents.inputs(random.key(0), 3, dtype)
    shapes: Any = torch.export.ShapesCollection()
    batch = torch.export.Dim("batch")
    for tensor in inputs:
        shapes[tensor] = {0: batch}
    try:
        picked = module if selector is None else pick(module, selector)
        program = torch.export.export(picked, inputs, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        (folder / "generator.pt2").unlink(missing_ok=True)  # An older one would not match the weights.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"The state dict is in {folder}, but torch.export cannot trace the generator for any batch size: "
            f"{cause} In forward, use x.shape[0] for len(x), and do not branch on a tensor's values."
        ) from error
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    _files.write(folder / "generator.pt2", buffer.getvalue())
    if onnx:
        _write_onnx(program, ["latents", "labels"][: len(inputs)], folder)


def _write_onnx(program: torch.export.ExportedProgram, names: list[str], folder: Path) -> None:
    try:
        converted = torch.onnx.export(program, input_names=names, output_names=["samples"], verbose=False)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(
            f"The other files are in {folder}, but the generator has no ONNX form: {cause} Replace that "
            "operation, or use generator.pt2."
        ) from error
    assert converted is not None
    _files.write(folder / "generator.onnx", converted.model_proto.SerializeToString())


def _write_state_dict(entries: dict[str, object], folder: Path) -> None:
    tensors = {
        name: value
        for name, value in entries.items()
        if isinstance(value, Tensor) and not _checkpoint.is_unstorable(value)
    }
    _files.write(folder / "generator.safetensors", safetensors.torch.save(_checkpoint.host_copies(tensors)))
    whole = folder / "generator.pt"
    if len(tensors) == len(entries):
        return
    with _files.writing(whole), _files.replacing(whole) as file:
        torch.save(entries, file)
    warnings.warn(
        f"generator.safetensors lacks {', '.join(sorted(entries.keys() - tensors))}, which that format "
        f"cannot hold. The whole state dict is in {whole}, for torch.load.",
        FuncganWarning,
        stacklevel=4,
    )
