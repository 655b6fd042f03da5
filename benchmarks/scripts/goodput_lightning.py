"""The same job with Lightning's own checkpoints, a loader that it can resume, and no logger or progress bar."""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.gauges import killing


class Job(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def on_train_batch_end(self, *_):
        killing.stepped(self.global_step)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


steps, every = map(int, sys.argv[1:])
data, model = killing.job(steps)
trainer = lightning.Trainer(
    accelerator="cpu",
    max_steps=steps,
    callbacks=[ModelCheckpoint("saved", "{step:08}", every_n_train_steps=every)],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
loader = StatefulDataLoader(data, killing.BATCH, shuffle=True)
trainer.fit(Job(model), loader, ckpt_path=max(Path("saved").glob("*.ckpt"), default=None), weights_only=False)
killing.finished(model)
