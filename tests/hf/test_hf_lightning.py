"""A Lightning module on rings, against the same module in one process."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

pytest.importorskip("transformers")
pytest.importorskip("lightning")

import lightning

from gradients import assert_same, weights
from ring_attention import RingSampler, hf
from tiny_models import as_lightning_finds_torchrun, as_under_torchrun, make_model
from trainer_runs import SAMPLES, collate

DATA = [{"input_ids": sample["input_ids"]} for sample in SAMPLES[:12]]


class _Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.on_rings = make_model().double(), dist.is_initialized()
        if self.on_rings:
            hf.enable(self.model, require_ring=True)

    def train_dataloader(self):
        if not self.on_rings:
            return DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 1, 0), collate_fn=collate)
        sampler = RingSampler(DATA, 2)
        self.ring_group = sampler.group
        return DataLoader(DATA, 4 // sampler.num_replicas, sampler=sampler, collate_fn=collate)

    val_dataloader = train_dataloader

    def training_step(self, batch):
        if self.on_rings:
            return hf.loss(self.model, hf.shard_batch(batch, self.ring_group))
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


def _fit(folder):
    """Two epochs, of which a new module takes the second from the first one's checkpoint."""
    spread = {"strategy": "ddp", "devices": dist.get_world_size()} if dist.is_initialized() else {}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    for epochs, resumed in ((1, None), (2, folder / "last.ckpt")):
        module = _Module()
        start = weights(module)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, accumulate_grad_batches=2, **spread, **quiet
        )
        trainer.fit(module, ckpt_path=resumed)
        trainer.save_checkpoint(folder / "last.ckpt")
    updates = {name: x - start[name] for name, x in weights(module).items()}
    return updates | {"loss": trainer.callback_metrics["loss"]}


def _fit_on_rings(folder):
    with as_lightning_finds_torchrun():
        return _fit(folder)


@pytest.mark.parametrize("world", [2, 4])
def test_matches_one_process(ranks, tmp_path, world):
    expected = _fit(tmp_path / "one")
    for found in ranks.run(world, as_under_torchrun, _fit_on_rings, tmp_path / "rings"):
        assert_same(found, expected)
