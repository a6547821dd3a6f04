"""`RingAccelerator`: accelerate's `Accelerator`, with a ring in the place of a device."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import gather_object, recursively_apply
from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ring_attention.hf.accelerator import deepspeed, gathering, shuffling
from ring_attention.hf.accelerator.loaders import Share, ring_loader, share_of
from ring_attention.hf.accelerator.notes import current_notes
from ring_attention.hf.accelerator.options import checked_ring_options, refuse, refused_options
from ring_attention.hf.accelerator.rings import form_rings
from ring_attention.hf.sharding import shard_batch, shard_batches
from ring_attention.patching import (
    is_accelerate_asking,
    is_prepared,
    mark_prepared,
    replace_scheduler_step,
)


class RingAccelerator(Accelerator):
    """An `Accelerator` in which each `ring_size` neighbouring ranks share their sequences.

    A ring takes the place of a device. Prepared loaders and schedulers, `num_processes`,
    `process_index`, and whatever is gathered, reduced or split all count rings. The run matches
    that of one process whose batch is as large as all the rings' together. `is_main_process` and
    `state` still speak of ranks.

    Args:
        ring_size: The number of ranks in a ring, which divides the number of processes. The
            default is all of them.
        ring_options: Keywords for each batch's `Ring`, such as `{"head_split": 2}`. Its length,
            group and documents come from the batch and from `ring_size`.

    The other arguments are `Accelerator`'s.
    """

    def __init__(
        self,
        *args: Any,
        ring_size: int | None = None,
        ring_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        refuse("RingAccelerator", refused_options(self))
        self._form_rings(ring_size, ring_options)
        if self.is_main_process:
            self.register_save_state_pre_hook(functools.partial(shuffling.save, self._shufflings))
            self.register_load_state_pre_hook(functools.partial(shuffling.load, self._shufflings))

    @classmethod
    def taking_over(
        cls, stock: Accelerator, ring_size: int | None, ring_options: Mapping[str, Any] | None
    ) -> "RingAccelerator":
        """One that goes on from `stock`, which a library made. The caller checks its options."""
        new = cls.__new__(cls)
        new.__dict__.update(vars(stock))
        new._form_rings(ring_size, ring_options)
        return new

    def _form_rings(self, ring_size: int | None, ring_options: Mapping[str, Any] | None) -> None:
        self.ring_options = checked_ring_options(ring_options)
        self.rings = form_rings(self, ring_size)
        self._checks = bool(self.ring_options.get("check", True))
        self._counts_ranks = False
        self._shufflings: list[shuffling.Shuffling] = []  # One for each prepared loader.
        notes = current_notes()
        assert notes is not None, "an accelerator has set up accelerate's state"
        self._notes, notes.counts_rings = notes, True
        notes.losses_add_up, notes.micro_batches_left = False, 0

    # Who is counted.

    @property
    def num_processes(self) -> int:
        """The number of rings."""
        by_rank = is_accelerate_asking() or self._counts_ranks
        return self.state.num_processes if by_rank else self.rings.number

    @property
    def process_index(self) -> int:
        """The number of this rank's ring. To write a file only once, ask `is_main_process`."""
        by_rank = is_accelerate_asking() or self._counts_ranks
        return self.state.process_index if by_rank else self.rings.own

    @contextmanager
    def counting_ranks(self) -> Iterator[None]:
        """Within this block, each rank is a process and gives a value, as in an `Accelerator`."""
        outer, self._counts_ranks = self._counts_ranks, True
        try:
            yield
        finally:
            self._counts_ranks = outer

    def split_between_processes(
        self, inputs: Any, apply_padding: bool = False
    ) -> AbstractContextManager[Any]:
        """A context that gives this ring's part of `inputs`."""
        state = SimpleNamespace(
            num_processes=self.num_processes, process_index=self.process_index, device=self.device
        )
        return PartialState.split_between_processes(state, inputs, apply_padding)

    def check_trigger(self) -> bool:
        """Whether any rank has called `set_trigger`."""
        with self.counting_ranks():
            return super().check_trigger()

    # Batches.

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Any = None,
    ) -> DataLoader[Any]:
        """A loader that deals its batches to the rings. All ranks go through it together."""
        if not is_prepared(data_loader):
            places = self.device_placement if device_placement is None else device_placement
            self._shufflings.append(shuffling.Shuffling())
            data_loader = ring_loader(
                data_loader,
                self.rings,
                self.dataloader_config,
                self._shufflings[-1],
                device=self.device if places else None,
                checks=self._checks,
            )
            mark_prepared(data_loader)
        return super().prepare_data_loader(data_loader)

    def shard_batch(self, batch: Mapping[str, Any], **ring_options: Any) -> dict[str, Any]:
        """`hf.shard_batch` on this rank's ring."""
        options = self.ring_options | ring_options
        return shard_batch(batch, self.rings.group, loss_group=self.rings.loss_group, **options)

    def shard_batches(
        self, batches: Sequence[Mapping[str, Any]], **ring_options: Any
    ) -> list[dict[str, Any]]:
        """`hf.shard_batches` on this rank's ring. `accumulate` takes the shards for one step."""
        options = self.ring_options | ring_options
        return shard_batches(batches, self.rings.group, loss_group=self.rings.loss_group, **options)

    # Steps.

    @contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """`Accelerator`'s. After `shard_batches`, a step ends with the last of those shards."""
        if not (left := self._notes.micro_batches_left):
            with super().accumulate(*models):
                yield
            return
        # The loader has run ahead, so its end tells nothing of this micro-batch.
        self.step, self.sync_gradients = 0, left == 1
        with ExitStack() as stack:
            if left > 1 and not self.gradient_state.plugin_kwargs.get("sync_each_batch"):
                for model in models:
                    stack.enter_context(self.no_sync(model))
            yield
        self._notes.micro_batches_left = left - 1

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """`Accelerator`'s, but it does not divide the losses of `shard_batches`, which add up."""
        notes = self._notes
        notes.micro_batches_left = max(notes.micro_batches_left - 1, 0)
        steps = self.gradient_accumulation_steps
        divides = steps > 1 and kwargs.get("scale_wrt_gas", True)  # The keyword is DeepSpeed's.
        super().backward(loss * steps if notes.losses_add_up and divides else loss, **kwargs)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """`Accelerator`'s, which under DeepSpeed wraps a scheduler without `prepare_scheduler`."""
        with deepspeed.schedules_by_ring(args, self.rings.size):
            prepared = super().prepare(*args, **kwargs)
        for result in prepared if len(args) > 1 else [prepared]:
            self._step_by_ring(result)
        return prepared

    def free_memory(self, *objects: Any) -> Any:
        """`Accelerator`'s, which forgets the loaders that it has prepared."""
        self._shufflings.clear()
        return super().free_memory(*objects)

    def prepare_scheduler(self, scheduler: Any) -> AcceleratedScheduler:
        """A scheduler that steps once for each ring, as `Accelerator`'s does for each process."""
        prepared = super().prepare_scheduler(scheduler)
        self._step_by_ring(prepared)
        return prepared

    def _step_by_ring(self, prepared: Any) -> None:
        """DeepSpeed's engine steps a scheduler of its own, once."""
        is_engines = isinstance(prepared, DeepSpeedSchedulerWrapper)
        if isinstance(prepared, AcceleratedScheduler) and not is_engines:
            replace_scheduler_step(prepared, functools.partial(_step, self.rings.number))

    # Gathering.

    def gather(self, tensor: Any) -> Any:
        """Each ring's rows, once. The rings may have different numbers of them."""
        if self._counts_ranks:
            return super().gather(tensor)
        gathering.check_alike(tensor, self.rings, self._checks)
        options = {"rings": self.rings, "device": self.device, "error_on_other_type": True}
        return recursively_apply(gathering.gather_rows, tensor, **options)

    def gather_object(self, items: Sequence[Any]) -> list[Any]:
        """accelerate's `gather_object`, with each ring's items once."""
        if self._counts_ranks:
            return gather_object(items)
        gathering.check_alike(items, self.rings, self._checks)
        return gathering.gather_items(items, self.rings)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """`gather` or `gather_object`, without the rows that only fill the loader's last batch."""
        share = None if self._counts_ranks else share_of(self.gradient_state.active_dataloader)
        if use_gather_object or not gathering.holds_only_tensors(input_data):
            return self.gather_object(_own_rows(input_data, share))
        return self.gather(recursively_apply(_own_rows, input_data, share))

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """The sum, mean or maximum of the rings' values."""
        if self._counts_ranks:
            return super().reduce(tensor, reduction, scale)
        gathering.check_alike(tensor, self.rings, self._checks)
        options = {"rings": self.rings, "reduction": reduction, "error_on_other_type": True}
        return recursively_apply(gathering.reduce_over_rings, tensor, **options)


def _own_rows(rows: Any, share: Share | None) -> Any:
    """`rows`, cut to the ring's samples if there is one for each place in a full batch."""
    if share is None:
        return rows
    if isinstance(rows, Tensor) and rows.dim() == 0:
        rows = rows[None]
    return rows[: share.own] if not share.own or len(rows) == share.batch_size else rows


def _step(
    rings: int, prepared: AcceleratedScheduler, once: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    if not (prepared.step_with_optimizer and prepared.gradient_state.sync_gradients):
        return once(*args, **kwargs)
    inner = prepared.scheduler
    for _ in range(rings):
        # A last round that is short would take `OneCycleLR` past its end, where it raises.
        if not hasattr(inner, "total_steps") or inner.last_epoch < inner.total_steps:
            once(*args, **kwargs)
