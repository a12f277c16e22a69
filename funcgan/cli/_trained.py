"""A trained generator, rebuilt from its run folder alone."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from funcgan import Latents, Model, data, distributed, random
from funcgan._engine import averages
from funcgan._files import JsonObject
from funcgan._modules.net import Net
from funcgan.data._load import BUILT_IN, as_begun, earlier_reading
from funcgan.errors import InputError
from funcgan.nets import _spec
from funcgan.training import _checkpoint, _folder

_CHUNK_ELEMENTS = 1 << 20


class Trained:
    def __init__(self, path: Path, device: str = "cpu") -> None:
        checkpoint = _checkpoint.read(path)
        run = checkpoint.run
        if run is not None and run["game"]["latents"] is None:
            raise InputError(
                f"The run in {path} has no generator. Get its nets in Python, with funcgan.load_checkpoint "
                "and game.module."
            )
        if run is None or run["generator"] is None:
            raise InputError(
                f"The generator in {path} cannot be rebuilt from the folder: it is not an unaltered net of "
                "funcgan.nets, trained by fit. In Python, make the game and call state = "
                "funcgan.load_checkpoint(folder, game.init()), then game.sample(state, count) or "
                "funcgan.export(game, state, folder)."
            )
        self.folder, self.step, self.device = (
            checkpoint.path.parent,
            checkpoint.step,
            distributed.init(device),
        )
        self.latents, self.data = Latents(**run["game"]["latents"]), _folder.imitated_data(run)
        self.spec, self.ema = run["generator"], "generator" in run["game"]["ema"]
        self.origin = run["notes"].get("loaded", {}).get(self.data.get("fingerprint"))
        where = "ema/generator/{}/" if self.ema else "{}/generator/"
        self._dtype = next(iter(checkpoint.under(where.format("params")).values())).dtype
        self._model = Model(_spec.build(self.spec).to(self.device, self._dtype))
        params, buffers = self._model.init()
        self._params = checkpoint.restore(params, where.format("params"))
        self._buffers = checkpoint.restore(buffers, where.format("buffers"))
        if self.ema:
            net = Net(self.module())
            self._params, self._buffers = averages.settled(net, self._params, self._buffers, self.latents)

    def module(self) -> nn.Module:
        return self._model.module(self._params, self._buffers)

    def samples(self, count: int, seed: int) -> Iterator[Tensor]:
        """In batches on the CPU. The latents are those of `game.sample`."""
        latent_key, noise_key = random.split(random.key(seed, self.device))
        inputs = self.latents.inputs(latent_key, count, self._dtype)
        size = max(1, min(256, _CHUNK_ELEMENTS // torch.Size(self.data.get("shape", ())).numel()))
        for index, part in enumerate(zip(*(tensor.split(size) for tensor in inputs), strict=True)):
            key = random.fold_in(noise_key, index) if index else noise_key
            with torch.no_grad():
                samples = self._model.apply(self._params, self._buffers, *part, key=key, training=False)[0]
            yield samples.cpu()

    def real(self, path: str | None) -> tuple[Tensor | data.Images | data.Table, str]:
        """Real samples, read and scaled as the training data was, and which split they are."""
        if path is None and self.origin is None:
            raise InputError(f"The run in {self.folder} does not say where its data is. Give --data.")
        options: JsonObject = dict(self.origin["options"]) if self.origin else {}
        if self.data.get("kind") == "images":
            options |= {"channels": self.data["shape"][0], "size": tuple(self.data["shape"][1:])}
        if path is None and self.origin["path"] not in BUILT_IN and not Path(self.origin["path"]).exists():
            raise InputError(f"The run's data is no longer at {self.origin['path']}. Give --data.")
        source = self.origin["path"] if path is None else path
        options["split"] = split = "test" if "test" in data.splits(source) else None
        real = data.load(source, **options)
        # A run that keeps an earlier reading of its training split is compared with a test split read alike.
        options["split"] = None
        train = data.load(source, **options) if split and isinstance(real, data.Images) else real
        if as_begun(train, [self.data.get("fingerprint", "")]) is not train:
            real = earlier_reading(real) or real
        seen = real.describe()["fingerprint"] == self.data.get("fingerprint")
        kind = "training data" if seen else "test split" if split else "other data"
        if isinstance(real, data.Table) and "scaling" in self.data:
            if list(real.columns) != self.data["columns"]:
                raise InputError(
                    f"{source} has the columns {list(real.columns)}, but the run has {self.data['columns']}. "
                    "Give a table with the same ones."
                )
            return data.Scaling.from_description(self.data).apply(real.values), kind
        return real, kind
