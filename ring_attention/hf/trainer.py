"""`RingTrainer`: transformers' `Trainer`, with each sequence spread over a ring."""

import functools
import inspect
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import seed_worker

from ring_attention.groups import data_group, ring_group
from ring_attention.hf.batch import IGNORE, LABELS, notes_of
from ring_attention.hf.enabling import enable, is_enabled
from ring_attention.hf.model.supported import check_adapters
from ring_attention.hf.scoring import sparing_logits
from ring_attention.hf.sharded_logits import sharded_logits, whole
from ring_attention.hf.sharding import shard_batches
from ring_attention.hf.structure import Head, head_of, models_in
from ring_attention.patching import check_trainer_methods, forget_preparation
from ring_attention.ring import Ring

_DRAWS = 8  # A sample that comes out the same so many times is taken not to be random.
_WHOLE_DATASET = (
    "RingTrainer deals the samples to the rings itself, so a dataset that is already split would "
    "lose some. Give every rank the whole dataset, in one order: leave out split_dataset_by_node, "
    "shard and any seed that depends on the rank."
)


class RingTrainer(Trainer):
    """A `Trainer` in which each `ring_size` neighbouring ranks share their sequences.

    A ring takes the place of a device: it gets `per_device_train_batch_size` samples, and the run
    matches that of one process whose batch is as large as all the rings' together. The model goes
    through `enable` unless it already has.

    Args:
        ring_size: The number of ranks in a ring, which divides the number of processes. The
            default is all of them.
        ring_options: Keywords for each batch's `Ring`, in training and evaluation alike, such as
            `{"head_split": 2, "strategy": "ring"}`. Its length, group and documents come from the
            batch and from `ring_size`.

    The other arguments are `Trainer`'s.
    """

    def __init__(
        self,
        *args: Any,
        ring_size: int | None = None,
        ring_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.ring_options = _checked_ring_options(ring_options)
        _check_other_trainers(type(self))
        check_trainer_methods()
        super().__init__(*args, **kwargs)
        world = self.args.world_size
        self.ring_size = world if ring_size is None else ring_size
        if not isinstance(self.ring_size, int) or self.ring_size < 1 or world % self.ring_size:
            raise ValueError(
                f"ring_size is {ring_size!r}. Pass a divisor of the number of processes, {world}, "
                "and start them with torchrun."
            )
        self._check_options()
        self._rings = world // self.ring_size
        self._ring_index = self.args.process_index // self.ring_size
        self._ring_group: Any = None
        self._data_group: Any = None
        if world > 1:
            self._ring_group = ring_group(self.ring_size)
            self._data_group = data_group(self.ring_size)
        _enabled(self.model)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        """A new model, with `enable` called on it."""
        return _enabled(super().call_model_init(*args, **kwargs))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s, which after an evaluation would leave the ranks' gradients unaveraged."""
        if not self._averages_gradients(self.model_wrapped):
            assert self.model is not None
            forget_preparation(self.model)
            self.model_wrapped = self.model
        return super().train(*args, **kwargs)

    def _averages_gradients(self, model: nn.Module) -> bool:
        if self.args.world_size == 1 or self.is_fsdp_enabled:
            return True
        return any(isinstance(m, DistributedDataParallel | FSDPModule) for m in model.modules())

    def get_total_train_batch_size(self, args: Any) -> int:
        """The samples in a step, counting each ring once."""
        return super().get_total_train_batch_size(args) // self.ring_size

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | None]:
        """This rank's shards of a step's micro-batches, and their number of labels."""
        shards = self._shard(list(itertools.islice(epoch_iterator, num_batches)))
        return shards, self._labelled(shards[0]) if shards else None

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """One micro-batch's passes. The loss is a scalar, the same on all ranks."""
        if not self._averages_gradients(model):
            raise RuntimeError(
                "accelerate has not wrapped the model in DDP, so the ranks' gradients would not be "
                "averaged. Train with a new RingTrainer and a newly loaded model, before any "
                "evaluation."
            )
        # `Trainer` averages the logged losses over ranks, but not those after the last log.
        return self.accelerator.reduce(super().training_step(model, *args, **kwargs), "mean")

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """`Trainer`'s loss, which is taken as `hf.loss` takes it unless some code reads logits."""
        stock = super().compute_loss
        is_trainers = getattr(stock, "__func__", None) is Trainer.compute_loss
        one_graph = self.accelerator.state.dynamo_plugin.fullgraph
        if is_trainers and not return_outputs and not one_graph:
            inputs = sparing_logits(self.accelerator.unwrap_model(model, True, False), inputs)
        return stock(model, inputs, return_outputs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s loop, gathering each sample once and not once for each rank."""
        self.gather_function = functools.partial(recursively_apply, self._gather_samples)
        # Given a count of labels, TRL divides a router loss by this, in evaluation too.
        accumulated = getattr(self, "current_gradient_accumulation_steps", 1)
        self.current_gradient_accumulation_steps = 1
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            self.current_gradient_accumulation_steps = accumulated

    @torch.no_grad()
    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The loss, and the whole sequences' `(batch, length, vocabulary)` logits and labels.

        For `preprocess_logits_for_metrics`, the logits stay on their ranks until they are reduced.
        """
        self._share = inputs["share"]
        (shard,) = self._prepare_input(self._shard([inputs]))
        with self.compute_loss_context_manager():
            found = self.compute_loss(model, shard, not prediction_loss_only, self._labelled(shard))
        loss = self.accelerator.reduce(found if prediction_loss_only else found[0], "mean")
        labelled = any(name in inputs for name in LABELS)
        if prediction_loss_only:
            return loss if labelled else None, None, None
        ring, logits, length = shard["ring"], found[1]["logits"], inputs["input_ids"].shape[1]
        if self.preprocess_logits_for_metrics is None or ring.size == 1:
            logits = ring.unshard(logits)[:, :length]
        else:  # The loop would pad them to the longest, and so gather them.
            logits = sharded_logits(logits, ring, length, max(self._from_each_ring(length)))
        labels = ring.unshard(shard["labels"])[:, :length]
        return (loss, logits, labels) if labelled else (None, logits, None)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> DataLoader[Any]:
        """Every rank draws one process's batches, and collates its ring's part of each."""
        args = self.args
        collate = self._get_collator_with_removed_columns(self.data_collator, description)
        streamed = isinstance(dataset, IterableDataset)
        workers = args.dataloader_num_workers
        seed = functools.partial(seed_worker, num_workers=workers, rank=self._ring_index)
        checksum = None if streamed else _dataset_checksum(dataset)
        loader = DataLoader(
            dataset,
            batch_size * self._rings,
            sampler=None if streamed or sampler_fn is None else sampler_fn(dataset),
            collate_fn=functools.partial(
                _collate_share, collate, self._ring_index, batch_size, checksum
            ),
            drop_last=args.dataloader_drop_last,
            num_workers=workers,
            # A stream must come in the same order on every ring.
            worker_init_fn=seed if is_training and not streamed else None,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )
        return prepare_data_loader(
            loader,
            num_processes=1,
            process_index=0,
            use_seedable_sampler=True,
            data_seed=args.data_seed,
        )

    def _shard(self, batches: list[dict[str, Any]]) -> list[dict[str, Any]]:
        world = Ring(0, check=self.ring_options.get("check", True))
        checksums = [batch["share"].checksum for batch in batches]
        world.expect_same("their samples", checksums, _WHOLE_DATASET)
        world.agree("RingTrainer's next batches", {})
        fillers = [not batch["share"].own for batch in batches]
        batches = [_for_model(batch) for batch in batches]
        if self.ring_size > 1 and batches:
            # A collator may be random, so all ranks of a ring take the first one's batches.
            dist.broadcast_object_list(batches, group=self._ring_group, group_src=0)
        if (loader := self.accelerator.gradient_state.active_dataloader) is not None:
            # No sample is repeated, so `gather_for_metrics` must not drop the last ranks' values.
            loader.remainder = 0
        shards = shard_batches(batches, self._ring_group, **self.ring_options)
        for shard, is_filler in zip(shards, fillers, strict=True):
            notes = notes_of(shard["ring"])
            # `Trainer` adds each micro-batch's router loss, and multiplies by the world's size.
            notes.router_weight, notes.is_filler = 1 / self.args.world_size, is_filler
        return shards

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """`Trainer`'s estimate, for the tokens that the data had."""
        return super().floating_point_ops(_counted(inputs))

    def _track_num_input_tokens(self, inputs: dict[str, Any]) -> None:
        super()._track_num_input_tokens(_counted(inputs))

    def _labelled(self, shard: dict[str, Any]) -> Tensor:
        """All rings' labelled tokens. `Trainer` itself multiplies the loss by the world's size."""
        count = round(shard["num_items_in_batch"] * self.args.world_size)
        return torch.tensor(count, device=self.args.device)

    def _gather_samples(self, x: Tensor) -> Tensor:
        """The rows of this step's evaluation results, once from each ring that had samples."""
        x = whole(x)
        own = x if self._share.own else x[:0]
        if self._rings == 1:
            return own[: self._share.total]
        counts = self._from_each_ring(len(own))
        padded = own.new_zeros((max(counts), *own.shape[1:]), device=self.args.device)
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, group=self._data_group)
        rows = torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
        return rows[: self._share.total].to(x.device)

    def _from_each_ring(self, count: int) -> list[int]:
        return Ring(0, self._data_group).gather(count, "RingTrainer's evaluation")

    def _check_options(self) -> None:
        args, parallelism = self.args, self.accelerator.parallelism_config
        unsupported = {
            "label_smoothing_factor": args.label_smoothing_factor,
            "compute_loss_func": self.compute_loss_func,
            "a model without loss keywords": not self.model_accepts_loss_kwargs,
            "average_tokens_across_devices=False": (
                args.world_size > 1 and not args.average_tokens_across_devices
            ),
            "train_sampling_strategy='batch_rebalance'": (
                args.train_sampling_strategy == "batch_rebalance"
            ),
            "dataloader_in_order=False": not args.dataloader_in_order,
            "split_batches": self.accelerator.split_batches,
            "dispatch_batches": self.accelerator.dispatch_batches,
            "parallelism_config": parallelism and parallelism.non_data_parallel_size > 1,
            "tensor parallelism": self.get_tp_size() > 1,
            "deepspeed": self.is_deepspeed_enabled,
            "several GPUs in one process (start it with torchrun)": args.n_gpu > 1,
        }
        if names := [name for name, used in unsupported.items() if used]:
            raise ValueError(
                f"RingTrainer does not support {', '.join(names)}. Leave that out, or write the "
                "loop yourself with hf.shard_batch."
            )


class _Share(NamedTuple):
    """How many samples of a step this ring has, and how many all rings have together."""

    own: int
    total: int
    checksum: int  # Of what all ranks must have drawn alike.


def _checked_ring_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"ring_options is {options!r}. Pass a dict, such as {{'head_split': 2}}.")
    given = dict(options or {})
    decided = ("seq_len", "group", "cu_seqlens")
    known = [name for name in inspect.signature(Ring).parameters if name not in decided]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"ring_options has {unknown}. Use only {known}.")
    return given


def _check_other_trainers(kind: type) -> None:
    """TRL's trainers but one shift, sum or generate from a batch themselves."""
    for name in (base.__name__ for base in kind.__mro__ if base.__module__.startswith("trl.")):
        if name.endswith("Trainer") and not name.endswith(("SFTTrainer", "BaseTrainer")):
            raise TypeError(
                f"TRL's {name} would take each shard for a whole sequence. Write the loop with "
                "hf.completion_log_probs, as scripts/dpo_grpo.py does."
            )


def _collate_share(
    collate: Callable[[list[Any]], Any],
    index: int,
    size: int,
    checksum: int | None,
    samples: list[Any],
) -> dict[str, Any]:
    """A stream has no `checksum` of its own, and so gets that of the samples."""
    own = samples[index * size : (index + 1) * size]
    share = _Share(len(own), len(samples), _checksum(samples) if checksum is None else checksum)
    # A short last batch may leave this ring nothing, but it must still take part.
    return {**collate(own or samples[:1]), "share": share}


def _dataset_checksum(dataset: Any) -> int:
    """Its length, and its first sample unless that is drawn anew each time."""
    firsts = {_checksum(dataset[0]) for _ in range(_DRAWS if len(dataset) else 0)}
    return len(dataset) + (firsts.pop() if len(firsts) == 1 else 0)


def _checksum(x: Any) -> int:
    """Of the tokens in samples, or without tokens of their text and integers."""
    if isinstance(x, Mapping):
        return _checksum(x["input_ids"] if "input_ids" in x else list(x.values()))
    if isinstance(x, str):
        return zlib.crc32(x.encode(errors="replace"))
    if isinstance(x, list | tuple) and not (x and isinstance(x[0], int)):
        return zlib.crc32(repr([*map(_checksum, x)]).encode())
    with suppress(TypeError, ValueError, RuntimeError):
        if not (numbers := torch.as_tensor(x, device="cpu")).is_floating_point():
            return zlib.crc32(numbers.numpy().tobytes())
    return 0


def _for_model(batch: dict[str, Any]) -> dict[str, Any]:
    """`batch` without its share. A batch that only fills a gap gets no labels, and so no loss."""
    batch = dict(batch)
    if not batch.pop("share").own:
        batch["shift_labels"] = torch.full_like(batch["input_ids"], IGNORE, dtype=torch.int64)
    return batch


def _counted(shard: dict[str, Any]) -> dict[str, Any]:
    """The tokens of `shard` that one process would count: no filler, and no padding of ours."""
    if "ring" not in shard or "input_ids" not in shard:
        return shard
    notes = notes_of(shard["ring"])
    held = 0 if notes.is_filler else int((shard["ring"].positions < notes.length).sum())
    counted = {"input_ids": shard["input_ids"][:, :held]}
    if "attention_mask" in notes.given:  # A shard leaves out a mask that hides nothing.
        mask = shard.get("attention_mask", torch.ones_like(shard["input_ids"]))
        counted["attention_mask"] = mask[:, :held]
    return counted


def _enabled(model: Any) -> Any:
    for inner in models_in(model):
        if head_of(inner) not in (Head.CAUSAL, Head.NONE):
            raise ValueError(
                f"RingTrainer trains causal language models, and {type(inner).__name__} is none. "
                "Write the loop yourself with hf.enable and hf.shard_batch."
            )
        if not is_enabled(inner):
            enable(inner)
    check_adapters(model)
    return model
