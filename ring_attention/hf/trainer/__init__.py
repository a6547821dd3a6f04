"""`RingTrainer`: transformers' `Trainer`, with each sequence spread over a ring."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from ring_attention.hf.accelerator.deepspeed import check_can_train
from ring_attention.hf.accelerator.options import checked_ring_options, refuse
from ring_attention.hf.accelerator.ring_accelerator import RingAccelerator
from ring_attention.hf.trainer.checkpoints import WholeCheckpoints
from ring_attention.hf.trainer.kinds import kind_of
from ring_attention.hf.trainer.options import refused_options
from ring_attention.patching import check_trainer_methods, forget_preparation


class RingTrainer(WholeCheckpoints):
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

    accelerator: RingAccelerator

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        with suppress(TypeError):  # A class without a kind is refused once it is used.
            kind_of(cls).on_definition(cls)

    def __init__(
        self,
        *args: Any,
        ring_size: int | None = None,
        ring_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._asked_ring_size, self.ring_options = ring_size, checked_ring_options(ring_options)
        self._kind = kind_of(type(self))(self)
        check_trainer_methods()
        args, kwargs = self._kind.arguments(args, kwargs, ring_size)
        super().__init__(*args, **kwargs)
        refuse("RingTrainer", self._kind.refused_options() + refused_options(self))
        self._kind.install()

    @property
    def ring_size(self) -> int:
        """The number of ranks in a ring."""
        return self.accelerator.rings.size

    def create_accelerator_and_postprocess(self) -> None:
        """`Trainer`'s accelerator, as a `RingAccelerator`."""
        super().create_accelerator_and_postprocess()
        self.accelerator = RingAccelerator.taking_over(
            self.accelerator, self._asked_ring_size, self.ring_options
        )
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        self._kind.configure()

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        """A new model, with `enable` called on it."""
        model = super().call_model_init(*args, **kwargs)
        self._kind.enable(model)
        return model

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s, which after an evaluation would leave the ranks' gradients unaveraged."""
        check_can_train(self)
        if not self._averages_gradients(self.model_wrapped):
            assert self.model is not None
            forget_preparation(self.model)
            self.model_wrapped = self.model
        return super().train(*args, **kwargs)

    def _averages_gradients(self, model: nn.Module) -> bool:
        is_one_copy = self.args.world_size == self.get_tp_size()
        if is_one_copy or self.is_fsdp_enabled or self.is_deepspeed_enabled:
            return True
        return any(isinstance(m, DistributedDataParallel | FSDPModule) for m in model.modules())

    def get_total_train_batch_size(self, args: Any) -> int:
        """The samples in a step, counting each ring once."""
        return super().get_total_train_batch_size(args) // self._kind.ranks_of_a_batch

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        """Batches stay on the host, where they are sharded. `Trainer` moves what a step takes."""
        places, self.accelerator.device_placement = self.accelerator.device_placement, False
        try:
            return super()._get_dataloader(*args, **kwargs)
        finally:
            self.accelerator.device_placement = places

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """One micro-batch's passes. The loss is a scalar, the same on all ranks."""
        if not self._averages_gradients(model):
            raise RuntimeError(
                "accelerate has not wrapped the model in DDP, so the ranks' gradients would not be "
                "averaged. Train with a new RingTrainer and a newly loaded model, before any "
                "evaluation."
            )
        loss = self._kind.training_step(super().training_step, model, *args, **kwargs)
        # `Trainer` averages the logged losses over ranks, but not those after the last log.
        with self.accelerator.counting_ranks():
            return self.accelerator.reduce(loss, "mean")

    # The rest is for the trainer's kind to do.

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """A step's micro-batches, as this rank's model takes them, and their number of labels."""
        if self._stops_at_its_end():
            return [], None
        stock = super().get_batch_samples
        return self._kind.get_batch_samples(stock, epoch_iterator, num_batches, device)

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A micro-batch's loss."""
        return self._kind.compute_loss(super().compute_loss, model, inputs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s loop, gathering each sample once and not once for each rank."""
        return self._kind.evaluation_loop(super().evaluation_loop, *args, **kwargs)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> Any:
        """The loss, and the whole sequences' logits and labels."""
        stock = super().prediction_step
        return self._kind.prediction_step(stock, model, inputs, prediction_loss_only, ignore_keys)

    def floating_point_ops(self, inputs: Any) -> int:
        """`Trainer`'s estimate, for this rank's part of the tokens that the data had."""
        return self._kind.floating_point_ops(super().floating_point_ops, inputs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        self._kind.count_tokens(super()._track_num_input_tokens, inputs)
