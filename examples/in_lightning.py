"""A game inside a Lightning module: Lightning loops, logs and checkpoints, and funcgan takes the steps."""

from pathlib import Path
from typing import Any

import lightning
import torch
import typer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor
from torch.utils.data import DataLoader

import funcgan as fg


class Gan(lightning.LightningModule):
    def __init__(self, shape: tuple[int, ...], latent_size: int = 16, compile: bool = True) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.generator, self.critic = fg.nets.default_pair(shape, latent_size)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        nets = (self.generator, self.critic)
        return [torch.optim.Adam(net.parameters(), 5e-4, (0.5, 0.99)) for net in nets]

    def on_train_start(self) -> None:
        # By now the nets are on their device, and a resumed run has its weights and moments back.
        generator_optimizer, critic_optimizer = self.trainer.optimizers
        self.game = fg.recipes.gan(
            self.generator,
            self.critic,
            (self.hparams["latent_size"],),
            penalties=[fg.recipes.Penalty("r1", 0.1)],
            generator_optimizer=generator_optimizer,
            critic_optimizer=critic_optimizer,
            compile=self.hparams["compile"],
        )
        # The step picks the noise and the phases that are due.
        self.state = self.game.init(seed=0).replace(step=self.global_step)

    def training_step(self, batch: Tensor) -> None:
        self.state, info = self.game.step(self.state, batch)
        self.log_dict(info)
        # Lightning counts steps by its optimisers'. With no gradients, this one changes nothing.
        self.optimizers()[0].step()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.game.write_back(self.state)
        checkpoint["state_dict"] = self.state_dict()
        checkpoint["optimizer_states"] = [optimizer.state_dict() for optimizer in self.trainer.optimizers]

    def on_train_end(self) -> None:
        self.game.write_back(self.state)


def main(out: Path = Path("runs/lightning"), epochs: int = 20, compile: bool = True) -> None:
    """Trains on the digits, or resumes the run in --out."""
    lightning.seed_everything(0)
    data = fg.data.load("digits")
    images: Any = data.batch(range(len(data)))
    saver, last = ModelCheckpoint(out, "last", enable_version_counter=False), out / "last.ckpt"
    trainer = lightning.Trainer(
        max_epochs=epochs, devices=1, logger=CSVLogger(out), log_every_n_steps=20, callbacks=[saver]
    )
    trainer.fit(
        Gan(tuple(data.shape), compile=compile),
        DataLoader(images, 64, drop_last=True),
        ckpt_path=last if last.exists() else None,
    )


if __name__ == "__main__":
    typer.run(main)
