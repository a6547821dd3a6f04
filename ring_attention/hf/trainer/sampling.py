"""TRL's trainers that sample their own completions."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn

from ring_attention.hf.trainer import passes
from ring_attention.hf.trainer.kind import Stock
from ring_attention.hf.trainer.whole_batches import WholeBatches, running_kind
from ring_attention.patching import around_trl_function, wrap_method


class Sampling(WholeBatches):
    """The model's `generate` becomes `hf.generate`, on each ring for some of the prompts."""

    refused: ClassVar[dict[str, Callable[[Any], object]]] = WholeBatches.refused | {
        "use_vllm": lambda x: x.args.use_vllm,
        "use_transformers_continuous_batching": lambda x: getattr(
            x.args, "use_transformers_continuous_batching", False
        ),
        "cache_implementation": lambda x: x.args.cache_implementation not in (None, "dynamic"),
        "generation_kwargs with num_return_sequences": lambda x: (
            (x.args.generation_kwargs or {}).get("num_return_sequences", 1) != 1
        ),
        # Every rank would call these for every row.
        "tools": lambda x: getattr(x, "tools", None),
        "environment_factory": lambda x: getattr(x, "environment_factories", None),
        "rollout_func": lambda x: getattr(x, "rollout_func", None),
    }
    gathers: ClassVar[tuple[str, ...]] = ("gather_object",)  # Those that TRL imports by name.

    def install(self) -> None:
        super().install()
        assert self.trainer.model is not None
        wrap_method(self.trainer.model, "generate", _generate)
        around_trl_function(self.trl_class, "shuffle_sequence_dict", _shuffle)
        for name in self.gathers:
            around_trl_function(self.trl_class, name, _gather)

    def sample(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        rows = self.read(inputs, "generation_config")
        return passes.generated(self.spread, model, rows, inputs["generation_config"])


def _generate(model: nn.Module, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """`hf.generate` itself calls this, with `custom_generate`, to read its options."""
    kind = running_kind()
    if kind is None or "custom_generate" in kwargs:
        return stock(*args, **kwargs)
    return kind.sample(model, kwargs)


def _gather(stock: Stock, value: Any) -> Any:
    """Every rank already has what all the rings found."""
    return stock(value) if running_kind() is None else value


def _shuffle(stock: Stock, batch: Any) -> Any:
    """Dropout and reward functions draw differently on each rank, and all must shuffle alike."""
    if running_kind() is not None:
        torch.set_rng_state(*broadcast_object_list([torch.get_rng_state()]))
    return stock(batch)
