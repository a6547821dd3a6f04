"""Trainers whose loss is a sum over tokens or the model's own, and which thus take shards."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from transformers import Trainer

from ring_attention.hf.accelerator.rings import Rings
from ring_attention.hf.batch import LABELS
from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.scoring import sparing_logits
from ring_attention.hf.sharded_logits import sharded_logits, whole
from ring_attention.hf.structure import Head, head_of, models_in
from ring_attention.hf.trainer.kind import Kind, Stock
from ring_attention.patching import loss_gets_keywords
from ring_attention.ring import Ring


class Shards(Kind):
    """The trainer's own code sees one rank's shard, so within it the accelerator counts ranks."""

    trainers = ("transformers.Trainer", "trl.SFTTrainer")

    _head: Head | None = None  # Only that of a classifier or a masked language model is noted.
    _counts_labels = True  # Whether one process would divide by the labels of a whole step.

    def refused_options(self) -> list[str]:
        trainer, args = self.trainer, self.trainer.args
        refused = {
            "label_smoothing_factor": args.label_smoothing_factor,
            "compute_loss_func": trainer.compute_loss_func,
            "average_tokens_across_devices=False": (
                args.world_size > 1 and not args.average_tokens_across_devices
            ),
        }
        return [name for name, is_used in refused.items() if is_used]

    def enable(self, model: Any) -> None:
        super().enable(model)
        for inner in models_in(model):
            if head_of(inner) in (Head.TOKENS, Head.SEQUENCES):
                self._head, self._counts_labels = head_of(inner), loss_gets_keywords(inner)

    def get_batch_samples(
        self, stock: Stock, batches: Iterator[Any], count: int, device: torch.device
    ) -> tuple[list[Any], Tensor | None]:
        """This rank's shards of a step's micro-batches, and their number of labels."""
        step = list(itertools.islice(batches, count))
        counts_labels = self._counts_labels and self.trainer.model_accepts_loss_kwargs
        together = [step] if counts_labels else [[batch] for batch in step]
        shards = [shard for part in together for shard in self._shard(part)]
        return shards, self._labelled(shards[0]) if shards else None

    def training_step(self, stock: Stock, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        with self.trainer.accelerator.counting_ranks():
            return stock(model, *args, **kwargs)

    def compute_loss(
        self,
        stock: Stock,
        model: nn.Module,
        inputs: Any,
        return_outputs: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """`Trainer`'s loss, which is taken as `hf.loss` takes it unless some code reads logits."""
        accelerator = self.trainer.accelerator
        is_trainers = getattr(stock, "__func__", None) is Trainer.compute_loss
        one_graph = accelerator.state.dynamo_plugin.fullgraph
        if is_trainers and not (return_outputs or one_graph) and self._head is None:
            inputs = sparing_logits(accelerator.unwrap_model(model, True, False), inputs)
        with accelerator.counting_ranks():
            return stock(model, inputs, return_outputs, *args, **kwargs)

    def evaluation_loop(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s loop, whose results may be logits that are still on their ranks."""
        trainer, gather = self.trainer, self.trainer.gather_function
        trainer.gather_function = lambda results: gather(recursively_apply(whole, results))
        # Given a count of labels, TRL divides a router loss by this, in evaluation too.
        accumulated = getattr(trainer, "current_gradient_accumulation_steps", 1)
        trainer.current_gradient_accumulation_steps = 1
        try:
            return stock(*args, **kwargs)
        finally:
            trainer.current_gradient_accumulation_steps, trainer.gather_function = (
                accumulated,
                gather,
            )

    @torch.no_grad()
    def prediction_step(
        self,
        stock: Stock,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The loss, and the whole sequences' logits and labels."""
        trainer, labelled = self.trainer, any(name in inputs for name in LABELS)
        (shard,) = trainer._prepare_input(self._shard([inputs]))
        with trainer.accelerator.counting_ranks(), trainer.compute_loss_context_manager():
            if self._head is not None and not labelled:  # A classifier then has no loss.
                loss, outputs = None, model(**shard)
            else:
                count = self._labelled(shard)
                found = trainer.compute_loss(model, shard, not prediction_loss_only, count)
                loss, outputs = (found, None) if prediction_loss_only else found
                loss = trainer.accelerator.reduce(loss, "mean") if labelled else None
        if prediction_loss_only:
            return loss, None, None
        if self._head is Head.SEQUENCES:
            return loss, outputs["logits"], shard["labels"] if labelled else None
        ring = shard["ring"]
        length = notes_of(ring).length
        labels = ring.unshard(shard["labels"])[:, :length] if labelled else None
        return loss, self._whole_logits(outputs["logits"], ring, length), labels

    def _whole_logits(self, logits: Tensor, ring: Ring, length: int) -> Tensor:
        """For `preprocess_logits_for_metrics`, they stay on their ranks until they are reduced."""
        if self.trainer.preprocess_logits_for_metrics is None or ring.size == 1:
            return ring.unshard(logits)[:, :length]
        # The loop would pad them to the longest, and so gather them.
        longest = max(self.trainer.accelerator.gather_object([length]))
        return sharded_logits(logits, ring, length, longest)

    def count_tokens(self, stock: Stock, inputs: Any) -> None:
        with self.trainer.accelerator.counting_ranks():
            stock(_counted(inputs, self.trainer.accelerator.rings))

    def floating_point_ops(self, stock: Stock, inputs: Any) -> int:
        return stock(_counted(inputs, self.trainer.accelerator.rings))

    def _shard(self, batches: list[Any]) -> list[dict[str, Any]]:
        shards = self.trainer.accelerator.shard_batches(batches)
        if not self.trainer.model_accepts_loss_kwargs:  # `Trainer` then takes each loss as it is.
            return shards
        ranks = self._averaged_ranks()
        for notes in (notes_of(shard["ring"]) for shard in shards):
            # `Trainer` multiplies any loss by the number of ranks, and adds those of a step.
            assert notes.labelled is not None
            assert notes.rows is not None
            notes.router_weight = 1 / ranks
            notes.labelled, notes.rows = notes.labelled * ranks, notes.rows * ranks
        return shards

    def _labelled(self, shard: dict[str, Any]) -> Tensor | None:
        """All rings' labelled tokens. `Trainer` itself multiplies by the number of ranks."""
        if not self.trainer.model_accepts_loss_kwargs:  # Most multimodal models say so.
            return None
        count = round(shard["num_items_in_batch"] * self._averaged_ranks())
        return torch.tensor(count, device=self.trainer.args.device)

    def _averaged_ranks(self) -> int:
        rings = self.trainer.accelerator.rings
        return rings.number * rings.size


def _counted(shard: dict[str, Any], rings: Rings) -> dict[str, Any]:
    """The tokens of `shard` that one process would count: no filler, copy or padding of ours."""
    if "ring" not in shard or "input_ids" not in shard:
        return shard
    notes = notes_of(shard["ring"])
    is_extra = notes.is_filler or rings.tp_rank > 0
    held = 0 if is_extra else int((shard["ring"].positions < notes.length).sum())
    counted = {"input_ids": shard["input_ids"][:, :held]}
    if "attention_mask" in notes.given:  # A shard leaves out a mask that hides nothing.
        mask = shard.get("attention_mask", torch.ones_like(shard["input_ids"]))
        counted["attention_mask"] = mask[:, :held]
    return counted
