"""TRL's trainers that learn from a data set of preferences."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from ring_attention.hf.trainer.kind import Stock
from ring_attention.hf.trainer.whole_batches import WholeBatches, running
from ring_attention.patching import around_precomputing

if TYPE_CHECKING:
    from ring_attention.hf.trainer import RingTrainer


class Preferences(WholeBatches):
    """A policy's log-probabilities against those of a reference, which may be precomputed."""

    trainers = ("trl.DPOTrainer", "trl.KTOTrainer")

    def __init__(self, trainer: "RingTrainer") -> None:
        super().__init__(trainer)
        around_precomputing(trainer, self._precompute)

    def refused_options(self) -> list[str]:
        """TRL would give it the whole batch's logits, from a pass of its own on each rank."""
        return ["compute_metrics"] if self.trainer.compute_metrics else []

    def _precompute(self, stock: Stock, model: nn.Module, inputs: Any) -> Any:
        self.enable(model)  # TRL's `__init__` calls this, so it comes before `install`.
        with running(self):
            return stock(model, inputs)


class RewardModels(WholeBatches):
    """A classifier's scores for all chosen rows, and then for all rejected ones."""

    trainers = ("trl.RewardTrainer",)

    def prompt_numbers(self, rows: int) -> Sequence[Hashable]:
        return [*range(rows // 2)] * 2
