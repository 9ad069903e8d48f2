"""Accelerate and Lightning on a plan, against plain PyTorch on one process."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from support.launching import launched
from support.parity import assert_close, assert_same_state
from support.ranks import on_ranks

OPTIONS = dict(measure=False, strategy="fsdp")
EXAMPLE = (torch.zeros(2, 6),)
adam = partial(torch.optim.AdamW, lr=0.05, eps=1e-3)


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))
    model[2].weight = model[0].weight
    return model


def loader(rows):
    source = torch.Generator().manual_seed(1)
    return DataLoader(TensorDataset(*(torch.randn(16, n, generator=source) for n in (6, 3))), rows)


def by_hand(epochs, in_bf16=False):
    """Two batches of four rows a step, clipped."""
    model = network()
    optimizer = adam(model.parameters())
    for index, (x, y) in enumerate([*loader(4)] * epochs):
        with torch.autocast("cpu", enabled=in_bf16):
            found = model(x)
        (mse_loss(found.float(), y) / 2).backward()
        if index % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
            optimizer.zero_grad()
    return model


@pytest.mark.parametrize("precision", ["no", "bf16"])
@on_ranks(2)
def test_accelerate_accumulates_saves_and_resumes(precision, tmp_path):
    from accelerate import Accelerator
    from safetensors.torch import load_model

    from shardruntime.integrations.accelerate import parallelize_model

    tolerance = 1e-2 if precision == "bf16" else None
    for epochs in (1, 2):
        with launched():
            accelerator = Accelerator(
                cpu=True, mixed_precision=precision, gradient_accumulation_steps=2
            )
            model = parallelize_model(accelerator, network(), EXAMPLE, **OPTIONS)
            assert model.plan.accumulate and ("bfloat16" in str(model.plan)) == bool(tolerance)
            model, optimizer, batches = accelerator.prepare(
                model, adam(model.parameters()), loader(2)
            )
            if epochs == 2:
                accelerator.load_state(tmp_path / "state")
            for x, y in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(mse_loss(model(x), y))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.2)
                    optimizer.step()
                    optimizer.zero_grad()
            accelerator.save_state(tmp_path / "state")
            accelerator.save_model(model, tmp_path / "model")
            whole = accelerator.get_state_dict(model)
        want = by_hand(epochs, precision == "bf16")
        assert_same_state(model, want, tolerance)
        for folder in ("state", "model"):
            load_model(saved := network(), tmp_path / folder / "model.safetensors")
            assert_same_state(saved, want, tolerance)
        assert type(whole["4.weight"]) is torch.Tensor
        assert_close(whole["4.weight"], want[4].weight, tolerance=tolerance)


def lightning_module(extra=None):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.extra = network(), extra

        def configure_model(self):
            self.net = self.trainer.strategy.parallelize(self.net, EXAMPLE, **OPTIONS)

        def training_step(self, batch):
            return mse_loss(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("held", self.training_step(batch), sync_dist=True)

        def configure_optimizers(self):
            return adam(self.parameters())

    return Regression()


@pytest.mark.parametrize("in_shards", [True, False])
@on_ranks(2)
def test_lightnings_trainer_accumulates_saves_and_resumes(in_shards, tmp_path):
    import lightning

    from shardruntime.integrations.lightning import TrainerStrategy

    def trainer(epochs):
        return lightning.Trainer(
            accelerator="cpu", devices=2, max_epochs=epochs, logger=False,
            strategy=TrainerStrategy(save_distributed_checkpoint=in_shards),
            accumulate_grad_batches=2, gradient_clip_val=0.2, enable_checkpointing=False,
            enable_progress_bar=False, enable_model_summary=False,
        )  # fmt: skip

    # Each rank takes every other row, so two ranks' batches make up four rows in a row.
    def batches():
        data = loader(2).dataset
        return DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data, shuffle=False))

    for epochs, resumed in ((1, None), (2, tmp_path / "last")):
        with launched():
            (fitter := trainer(epochs)).fit(
                module := lightning_module(), batches(), ckpt_path=resumed
            )
            fitter.save_checkpoint(tmp_path / "last")
            (found,) = fitter.validate(module, loader(2), verbose=False)
        assert_same_state(module.net, want := by_hand(epochs))
        x, y = loader(2).dataset.tensors
        assert found["held"] == pytest.approx(mse_loss(want(x), y).item(), rel=1e-4)
    with launched(), pytest.raises(ValueError, match=r"extra.weight is in no planned module"):
        trainer(1).fit(lightning_module(nn.Linear(1, 1)), batches())
    thawed = lightning_module(nn.Linear(1, 1).requires_grad_(False))
    thawed.on_train_epoch_end = thawed.extra.requires_grad_
    with launched(), pytest.raises(ValueError, match=r"extra.weight is in no planned module"):
        trainer(2).fit(thawed, batches())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@on_ranks(2)
def test_fabric_accumulates_saves_and_resumes(precision, tmp_path):
    import lightning

    from shardruntime.integrations.lightning import FabricStrategy

    for epochs in (1, 2):
        with launched():
            strategy = FabricStrategy(EXAMPLE, accumulate=True, **OPTIONS)
            fabric = lightning.Fabric(
                accelerator="cpu", strategy=strategy, devices=2, precision=precision
            )
            fabric.launch()
            with pytest.raises(ValueError, match="setup_optimizers"):
                fabric.setup(model := network(), adam(model.parameters()))
            model = fabric.setup(model)
            optimizer = fabric.setup_optimizers(adam(model.parameters()))
            state = {"model": model, "optimizer": optimizer}
            if epochs == 2:
                fabric.load(tmp_path / "last", state)
            for index, (x, y) in enumerate(fabric.setup_dataloaders(loader(2))):
                with fabric.no_backward_sync(model, enabled=not index % 2):
                    fabric.backward(mse_loss(model(x), y) / 2)
                if index % 2:
                    fabric.clip_gradients(model, optimizer, max_norm=0.2)
                    optimizer.step()
                    optimizer.zero_grad()
            fabric.save(tmp_path / "last", state)
        is_mixed = precision == "bf16-mixed"
        assert_same_state(model, by_hand(epochs, is_mixed), 1e-2 if is_mixed else None)
