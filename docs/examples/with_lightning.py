"""torchrun --nproc-per-node=2 with_lightning.py runs/lightning"""

import sys

import lightning
import torch
from torch import nn

from shardruntime.integrations.lightning import TrainerStrategy

torch.manual_seed(0)
rows = torch.randn(256, 32)


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))

    def configure_model(self):
        self.net = self.trainer.strategy.parallelize(self.net, (rows[:8],), budget="1GiB")

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.net(batch), batch)
        self.print(f"loss {loss.item():.3f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


trainer = lightning.Trainer(
    strategy=TrainerStrategy(), devices=2, max_epochs=1, default_root_dir=sys.argv[1]
)
trainer.fit(Autoencoder(), torch.utils.data.DataLoader(rows, 8))
