"""TRL's trainers that reward a group of completions for each prompt: GRPO and RLOO."""

import warnings
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from ring_attention.hf.trainer.kind import Stock
from ring_attention.hf.trainer.regrouping import Regrouped
from ring_attention.hf.trainer.reward_functions import spread_over_ranks
from ring_attention.hf.trainer.sampling import Sampling
from ring_attention.hf.trainer.whole_batches import trl_class_of
from ring_attention.patching import (
    around_trl_configuration,
    buffered_batches,
    has_trls_loss,
    keep_from_autocast,
    without_trls_metrics,
)

# GRPO's losses that divide each row's terms by the same number in every micro-batch.
_SUMS_OVER_ROWS = ("grpo", "sapo", "dr_grpo", "cispo", "dapo", "vespo", "luspo")


class Groups(Sampling):
    trainers = ("trl.GRPOTrainer", "trl.RLOOTrainer")
    gathers = ("gather", "gather_object")

    _step: Regrouped | None = None

    @classmethod
    def on_definition(cls, trainer: type) -> None:
        around_trl_configuration(trl_class_of(trainer), _note_derived)

    def convert(self, args: Any, rings: int, is_new: bool) -> None:
        """TRL's configuration has counted ranks."""
        batch, steps = args.per_device_train_batch_size, args.steps_per_generation
        if is_new and _has_chosen_the_batch(args, rings):
            steps, rest = divmod(args.generation_batch_size, batch)
            if rest:
                raise ValueError(
                    f"generation_batch_size is {args.generation_batch_size}. Pass a multiple of "
                    f"the batch size of all rings, {batch}."
                )
        args.steps_per_generation, args.generation_batch_size = steps, batch * steps
        _check_groups("per_device_train_batch_size", batch * steps, args.num_generations)
        if args.eval_strategy != "no":
            size = args.num_generations_eval or args.num_generations
            _check_groups("per_device_eval_batch_size", args.per_device_eval_batch_size, size)

    def install(self) -> None:
        super().install()
        trainer: Any = self.trainer
        self.temperature = trainer.temperature
        trainer.reward_funcs = [self._reward(function) for function in trainer.reward_funcs]
        if getattr(trainer.args, "cast_lm_head_to_fp32", False):
            for model in (trainer.model, trainer.ref_model):
                if model is not None:
                    keep_from_autocast(model.get_output_embeddings(), trainer.args.device.type)

    def _reward(self, function: Any) -> Any:
        if not isinstance(function, nn.Module):
            return spread_over_ranks(self.trainer, function, self._group_size)
        with suppress(ValueError):  # A model that cannot run on a ring runs whole on each rank.
            self.enable(function)
        return function

    def _group_size(self) -> int:
        trainer: Any = self.trainer
        return trainer.num_generations if trainer.model.training else trainer.num_generations_eval

    def prompt_numbers(self, rows: int) -> Sequence[Hashable]:
        return [row // self._group_size() for row in range(rows)]

    def compute_loss(self, stock: Stock, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        take_loss, count = super().compute_loss, self.trainer.args.gradient_accumulation_steps
        batches = buffered_batches(self.trainer) if self._can_regroup() else []
        place = next((i for i, batch in enumerate(batches) if batch is inputs), None)
        if place is not None and place % count == 0:
            self._step = Regrouped(batches[place : place + count])
        if (step := self._step) is None or place is None or place % count != step.done:
            return take_loss(stock, model, inputs, *args, **kwargs)

        def regrouped(model: nn.Module, _: Any) -> Any:
            with without_trls_metrics(self.trainer):
                return stock(*step.next(model), *args, **kwargs)

        loss = take_loss(regrouped, model, inputs)
        if step.done == count:
            self._step = None
            for stand_in, batch in step.replays():
                stock(stand_in, batch, *args, **kwargs)
        return loss

    def _can_regroup(self) -> bool:
        """Whether the step has several micro-batches, and its update is a sum over their rows."""
        trainer: Any = self.trainer
        args = trainer.args
        return (
            args.gradient_accumulation_steps > 1
            and args.steps_per_generation % args.gradient_accumulation_steps == 0
            and getattr(args, "loss_type", "grpo") in _SUMS_OVER_ROWS
            and getattr(args, "top_entropy_quantile", 1) == 1
            and not getattr(args, "entropy_coef", 0)
            and not getattr(args, "use_adaptive_entropy", False)
            and not trainer.aux_loss_enabled
            and has_trls_loss(trainer, self.trl_class)
        )


def _note_derived(stock: Stock, args: Any) -> None:
    is_chosen = args.generation_batch_size is not None
    stock(args)
    args.ring_attention_derived_batch = None if is_chosen else args.generation_batch_size


def _has_chosen_the_batch(args: Any, rings: int) -> bool:
    """Whether the user set `generation_batch_size`, and not `steps_per_generation` or neither."""
    size, steps = args.generation_batch_size, args.steps_per_generation
    if size is None or steps is None:
        return steps is None
    if hasattr(args, "ring_attention_derived_batch"):
        return size != args.ring_attention_derived_batch
    if rings < args.world_size:
        problem = (
            f"{type(args).__name__} has worked out generation_batch_size or steps_per_generation "
            "by counting ranks, and does not say which. Define your trainer's class before you "
            "make it, or afterwards set the one that you did not choose to None."
        )
        if steps != args.gradient_accumulation_steps:
            raise ValueError(problem)
        warnings.warn(
            f"generation_batch_size becomes {args.per_device_train_batch_size * steps} and not "
            f"{size}, as by default. {problem}",
            stacklevel=1,
        )
    return False


def _check_groups(option: str, rows: int, size: int) -> None:
    if rows % size:
        raise ValueError(
            f"The rings would sample {rows} completions at a time, which is no multiple of the "
            f"{size} for each prompt. A ring counts as one device, so raise {option}."
        )
