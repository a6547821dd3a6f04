"""Trainers that run as one process on every rank, while the rings share their models' passes.

Their losses and logs compare rows with each other, sort them, or average them in many ways. So each
rank holds the batch of all rings, and gets back all its rows' scores. No loss needs a correction.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

import torch.distributed as dist
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import TrainingArguments
from transformers.modeling_outputs import SequenceClassifierOutput

from ring_attention.hf.accelerator.options import refuse
from ring_attention.hf.batch import IGNORE
from ring_attention.hf.enabling import enabled_model_in
from ring_attention.hf.structure import Head, head_of, models_in
from ring_attention.hf.trainer import passes
from ring_attention.hf.trainer.kind import Kind, Stock
from ring_attention.hf.trainer.rows import Rows, Spread
from ring_attention.nn import TokenScores
from ring_attention.patching import (
    around_checkpointing_switches,
    fused_head_output,
    wrap_call,
)

_running: ContextVar["WholeBatches | None"] = ContextVar("running", default=None)


@contextmanager
def running(kind: "WholeBatches | None") -> Iterator[None]:
    """Only within this block do models and TRL's functions work for the trainer of `kind`."""
    token = _running.set(kind)
    try:
        yield
    finally:
        _running.reset(token)


def running_kind() -> Any:
    return _running.get()


def trl_class_of(trainer: type) -> type:
    """The class of TRL's that `trainer` comes from."""
    return next(x for x in trainer.__mro__ if x.__module__.startswith("trl."))


class WholeBatches(Kind):
    """The trainer's accelerator has one process, and its arguments the batch size of all rings."""

    # For each option, whether a trainer uses it. These are refused before TRL acts on them.
    refused: ClassVar[dict[str, Callable[[Any], object]]] = {
        "parallelism_config": lambda x: x.accelerator.parallelism_config,
        "FSDP's version 1": lambda x: x.is_fsdp_enabled and not x.accelerator.is_fsdp2,
        "torch_compile": lambda x: x.args.torch_compile,
        "a mask in ring_options": lambda x: x.ring_options.get("mask") is not None,
    }
    temperature = 1.0
    spread: Spread

    @property
    def ranks_of_a_batch(self) -> int:
        return self.trainer.args.world_size

    def arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], ring_size: int | None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def converted(x: Any) -> Any:
            if not isinstance(x, TrainingArguments):
                return x
            size = x.world_size if ring_size is None else ring_size
            if not isinstance(size, int) or size < 1 or x.world_size % size:
                return x  # The accelerator will say what is wrong.
            return self._converted(copy.copy(x), x.world_size // size)

        return tuple(map(converted, args)), {name: converted(x) for name, x in kwargs.items()}

    def _converted(self, args: Any, rings: int) -> Any:
        """Change `args` to those of one process. They may already be another trainer's."""
        before = _rings_counted(args)

        def of_all_rings(size: int) -> int:
            return size // (before or 1) * rings

        args.per_device_train_batch_size = of_all_rings(args.per_device_train_batch_size)
        args.per_device_eval_batch_size = of_all_rings(args.per_device_eval_batch_size)
        if getattr(args, "precompute_ref_batch_size", None):
            args.precompute_ref_batch_size = of_all_rings(args.precompute_ref_batch_size)
        self.convert(args, rings, is_new=before is None)
        args.ring_attention_rings = rings
        return args

    def convert(self, args: Any, rings: int, is_new: bool) -> None:
        """Make whatever else in `args` counts processes agree with their new batch sizes."""

    def configure(self) -> None:
        trainer, rings = self.trainer, self.trainer.accelerator.rings
        used = [name for name, is_used in self.refused.items() if is_used(trainer)]
        refuse(f"RingTrainer with TRL's {self.trl_class.__name__}", used)
        if _rings_counted(trainer.args) is None:  # TRL has made them itself, and has used them.
            if rings.number > 1:
                raise ValueError(
                    "With several rings, RingTrainer must see the trainer's configuration first. "
                    "Pass it as args."
                )
            self._converted(trainer.args, 1)
        options = {name: x for name, x in trainer.ring_options.items() if name != "mask"}
        self.spread = Spread(rings, options, trainer.accelerator.device)
        if rings.number > 1:
            as_one: dict[str, Any] = {
                "number": 1,
                "own": 0,
                "batch_group": dist.group.WORLD,
                "data_group": None,
            }
            trainer.accelerator.rings = rings._replace(**as_one)

    @property
    def trl_class(self) -> type:
        return trl_class_of(type(self.trainer))

    def install(self) -> None:
        fused_head_output()  # A version without it would run every pass whole, and say nothing.
        for model in (self.trainer.model, getattr(self.trainer, "ref_model", None)):
            if model is not None:
                self.enable(model)

    def enable(self, model: Any) -> None:
        super().enable(model)
        wrap_call(model, _call)
        for inner in models_in(model):
            around_checkpointing_switches(inner, _unless_running)

    def training_step(self, stock: Stock, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        with running(self):
            loss = stock(model, *args, **kwargs)
        if getattr(self.trainer.args, "sync_ref_model", False):
            # Without a backward pass, some units stay whole, and TRL would add shards to them.
            for part in getattr(self.trainer, "ref_model", nn.Module()).modules():
                if isinstance(part, FSDPModule):
                    part.reshard()
        return loss

    def compute_loss(
        self, stock: Stock, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        wrap_call(model, _call)  # Outside DDP, which must see the shard's outputs.
        with running(self):
            return stock(model, inputs, *args, **kwargs)

    def evaluation_loop(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        self.trainer.gather_function = self._results  # `Trainer` puts its own back afterwards.
        return stock(*args, **kwargs)

    def _results(self, results: Any) -> Any:
        """What one process keeps of an evaluation's batch. The data set's size cuts the last."""
        state = self.trainer.accelerator.gradient_state
        is_short = state.end_of_dataloader and not self.trainer.args.dataloader_drop_last
        kept = state.remainder if is_short and state.remainder > 0 else None
        return recursively_apply(lambda x: x[:kept], results)

    def prediction_step(self, stock: Stock, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with running(self):
            return stock(model, *args, **kwargs)

    # The passes that TRL asks for.

    def read(self, inputs: dict[str, Any], *others: str) -> Rows:
        """The rows among a model's keywords, which may have `others` too."""
        known = ("input_ids", "attention_mask", "use_cache", *others)
        if unknown := [name for name, x in inputs.items() if x is not None and name not in known]:
            raise ValueError(
                f"RingTrainer with TRL's {self.trl_class.__name__} takes text alone, but the batch "
                f"has {', '.join(unknown)}. Leave that out, or write the loop with hf.log_probs."
            )
        return Rows.read(inputs["input_ids"], inputs.get("attention_mask"), self.spread.checks)

    def score_tokens(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        """What TRL's fused head gives, which has no entry for a row's last token."""
        rows = self.read(inputs, "labels", "fused_lm_head", "output_router_logits")
        next_ids = passes.shifted(rows, inputs["labels"])
        statistics = model is not getattr(self.trainer, "ref_model", None)
        scores, aux_loss = passes.token_scores(
            self.spread,
            model,
            rows,
            next_ids,
            temperature=self.temperature,
            statistics=statistics,
            with_router_loss=bool(inputs.get("output_router_logits")),
        )
        scores, label_mask = scores[:, :-1], (next_ids[:, :-1] != IGNORE).to(scores.device)
        fields = TokenScores.from_columns(scores)._asdict() if statistics else {}
        fields |= {"log_probs": scores[..., 0], "label_mask": label_mask, "aux_loss": aux_loss}
        return fused_head_output()(**fields)

    def score_rows(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        """What a reward model gives. TRL passes it `margin`, which it does not read."""
        rows = self.read(inputs, "token_type_ids", "margin")
        keys, types = self.prompt_numbers(len(rows.ids)), inputs.get("token_type_ids")
        logits: Any = passes.row_scores(self.spread, model, rows, keys, types)
        return SequenceClassifierOutput(logits=logits)

    def prompt_numbers(self, rows: int) -> Sequence[Hashable]:
        """For each row that a reward model gets, which prompt it starts with."""
        return range(rows)


def _rings_counted(args: Any) -> int | None:
    """How many rings the batch sizes in a trainer's arguments are for, once they are converted."""
    return getattr(args, "ring_attention_rings", None)


def _call(model: nn.Module, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    kind = running_kind()
    if kind is not None and not args and "ring" not in kwargs:
        if kwargs.get("fused_lm_head"):
            return kind.score_tokens(model, kwargs)
        if head_of(enabled_model_in(model)) is Head.SEQUENCES:
            return kind.score_rows(model, kwargs)
    return stock(*args, **kwargs)


def _unless_running(_: nn.Module, switch: Stock, /, *args: Any, **kwargs: Any) -> None:
    """TRL turns checkpointing off and on again in each step, which would undo `save_memory`."""
    if running_kind() is None:
        switch(*args, **kwargs)
