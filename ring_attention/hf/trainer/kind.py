"""`Kind`: what `RingTrainer` does differently for one kind of trainer."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from ring_attention.hf.enabling import enable, is_enabled
from ring_attention.hf.model.supported import check_adapters
from ring_attention.hf.structure import models_in

if TYPE_CHECKING:
    from ring_attention.hf.trainer import RingTrainer

Stock = Callable[..., Any]  # The method of the class that `RingTrainer` is combined with.


class Kind:
    """Each method that takes `stock` runs in the place of the trainer's of the same name.

    `Shards` hands the trainer's own code a rank's shard, and `WholeBatches` all rings' batch.
    """

    trainers: ClassVar[tuple[str, ...]] = ()  # The classes that it serves, as `package.Class`.

    def __init__(self, trainer: "RingTrainer") -> None:
        self.trainer = trainer

    @classmethod
    def on_definition(cls, trainer: type) -> None:
        """Called as the class `trainer` is defined, which is usually before its arguments are."""

    @property
    def ranks_of_a_batch(self) -> int:
        """How many ranks share each of the loader's batches."""
        return self.trainer.ring_size

    def arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], ring_size: int | None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What the trainer's own `__init__` gets, out of what the user passed."""
        return args, kwargs

    def configure(self) -> None:
        """Called as soon as the trainer has its arguments and its accelerator, and nothing else."""

    def refused_options(self) -> list[str]:
        """Those of the trainer's options that this kind cannot honour, besides the common ones."""
        return []

    def install(self) -> None:
        """Called at the end of the trainer's `__init__`."""
        self.enable(self.trainer.model)

    def enable(self, model: Any) -> None:
        """Make the trainer's model, or a new one from `model_init`, take shards."""
        for inner in models_in(model):
            if not is_enabled(inner):
                enable(inner)
        check_adapters(model)

    def get_batch_samples(
        self, stock: Stock, batches: Iterator[Any], count: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """A step's micro-batches, and the `num_items_in_batch` that each of their losses gets."""
        return stock(batches, count, device)

    @abstractmethod
    def training_step(self, stock: Stock, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """A micro-batch's passes, and this rank's loss."""

    @abstractmethod
    def compute_loss(
        self, stock: Stock, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A micro-batch's loss."""

    @abstractmethod
    def evaluation_loop(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """The loop, with each sample gathered once."""

    @abstractmethod
    def prediction_step(
        self,
        stock: Stock,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None,
    ) -> Any:
        """A batch's loss, logits and labels."""

    def count_tokens(self, stock: Stock, inputs: Any) -> None:
        """In the place of the method that adds a micro-batch to `num_input_tokens_seen`."""
        stock(inputs)

    def floating_point_ops(self, stock: Stock, inputs: Any) -> int:
        """This rank's part of a micro-batch's, since `Trainer` adds up those of all ranks."""
        return stock(inputs) // self.ranks_of_a_batch
