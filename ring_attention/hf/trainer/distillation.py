"""TRL's distillation, whose divergence each rank takes for the tokens of its own shard."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ring_attention.hf.batch import IGNORE, without_loss
from ring_attention.hf.enabling import enabled_model_in
from ring_attention.hf.trainer import passes
from ring_attention.hf.trainer.kind import Stock
from ring_attention.hf.trainer.rows import Rows
from ring_attention.hf.trainer.sampling import Sampling
from ring_attention.nn import sum_over_ring
from ring_attention.patching import around_divergence

if TYPE_CHECKING:
    from ring_attention.hf.trainer import RingTrainer


class Distillation(Sampling):
    """TRL's loss gets one row, which stands for the tokens of this rank that have a label."""

    trainers = ("trl.DistillationTrainer",)

    _shard: dict[str, Any]
    _taken: Tensor  # Which of the shard's tokens that row stands for.

    def __init__(self, trainer: "RingTrainer") -> None:
        super().__init__(trainer)
        around_divergence(trainer, self._divergence, self._hidden_states)

    def install(self) -> None:
        super().install()
        trainer: Any = self.trainer
        for teacher in trainer.teacher_models.values():
            self.enable(teacher)

    def _divergence(
        self, stock: Stock, student: nn.Module, inputs: dict[str, Any], divisor: Any
    ) -> tuple[Tensor, ...]:
        """TRL's loss and its sums for the logs, added up over the teachers and the ranks."""
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        real = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
        rows = self.read({"input_ids": ids, "attention_mask": real, "images": inputs.get("images")})
        labels = rows.ids.clone()
        labels[:, : inputs["prompt_ids"].shape[1]] = IGNORE
        if divisor is None:
            divisor = inputs["completion_mask"].sum().clamp(min=1)

        teachers, results = inputs.get("teacher_id", [None] * len(ids)), []
        for teacher in dict.fromkeys(teachers):
            own = [row for row, name in enumerate(teachers) if name == teacher]
            part = Rows(rows.ids[own], rows.real[own])
            next_ids = passes.shifted(part, labels[own])
            # A teacher might not follow a tree that its student does.
            self._shard = passes.shard_labelled(
                self.spread, enabled_model_in(student), part, next_ids, shares_prompts=False
            ).shard
            found = stock(student, self._stand_in() | {"teacher_id": [teacher]}, divisor)
            ring = self._shard["ring"]
            results.append([self.spread.total(sum_over_ring(x, ring)) for x in found])
        return tuple(torch.stack(terms).sum(0) for terms in zip(*results, strict=True))

    def _stand_in(self) -> dict[str, Any]:
        """A rank without labels takes one token, so that all of its weights get a gradient."""
        is_labelled = self._shard["shift_labels"][0] != IGNORE
        self._taken = is_labelled.nonzero()[:, 0]
        if not len(self._taken):
            self._taken = self._taken.new_zeros(1)
        mask = is_labelled[None, self._taken].long()
        empty = {"prompt_ids": mask[:, :0], "prompt_mask": mask[:, :0]}
        return empty | {"completion_ids": torch.zeros_like(mask), "completion_mask": mask}

    def _hidden_states(self, model: nn.Module, *_: Any) -> Tensor:
        inputs = without_loss(self._shard)
        with self.trainer.accelerator.autocast():
            hidden = enabled_model_in(model).base_model(**inputs).last_hidden_state
        return hidden[:, self._taken]
