"""`Feature`: what one kind of part needs, so that a model does not take a shard for the whole."""

import functools
from collections.abc import Callable, Collection
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from ring_attention.hf.context import ShardRun, Stock, current_run, within
from ring_attention.hf.structure import layers_of
from ring_attention.patching import checkpoint_function, set_checkpoint_function, wrap_method

Forward = Callable[[], Any]  # The rest of a forward pass, on whatever `run.inputs` then holds.
Cached = Callable[[dict[str, Any]], Tensor | None]  # The rest of the way to `ShardedCache.attend`.
ELSEWHERE = "Use a model that docs/models.md lists"


class Feature:
    """A feature has an instance for each model that it applies to, and for that model's backbone.

    Instances are copied and pickled with their model. By default each method does nothing.
    """

    # What is refused unless a feature claims it:
    model_types: ClassVar[Collection[str]] = ()  # Types that were compared, and need this feature.
    layer_types: ClassVar[Collection[str]] = ()  # The kinds of layer that those types may have.
    media: ClassVar[Collection[str]] = ()  # The model's inputs that are not text.

    def applies(self, model: Any) -> bool:
        """Whether `model` has this kind of part."""
        return True

    def unsupported(self, model: Any) -> str | None:
        """Why a ring would get this part of `model` wrong, and what to do. Nothing is changed."""
        return None

    def check_wrapper(self, model: Any, wrapper: nn.Module) -> None:
        """Refuse what `enable` was given, which holds `model` or is it. Nothing is changed."""

    def install(self, model: Any) -> None:
        """Prepare `model`. This may be called again, and for its backbone too."""

    def check(self, model: Any, run: ShardRun) -> None:
        """Refuse a call on two or more ranks, before any layer. An error reaches all of them."""

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        """The outputs of a pass on a shard. It may change `run.inputs` before `forward()`."""
        return forward()

    def before_attention(
        self, module: nn.Module, arguments: dict[str, Any], options: dict[str, Any]
    ) -> None:
        """Change the `arguments` of `attention()`, and pop those of the layer's `options` used."""

    def attend(self, module: nn.Module, arguments: dict[str, Any]) -> Tensor | None:
        """A layer's output in place of `attention(**arguments)` and of the cache's, or `None`."""
        return None

    def around_cache(
        self, module: nn.Module, run: ShardRun, cached: Cached, arguments: dict[str, Any]
    ) -> Tensor | None:
        """A layer's attention in `generate`, whose cache keeps the `k` and `v` that `cached` gets.

        That returns `None` for the prompt, to which the ring attends with the first `arguments`.
        A part that is no attention keeps what it needs by `run.cache.keep_state`.
        """
        return cached(arguments)


class LayerFeature(Feature):
    """A feature that works inside layers, and so needs `current_run()` when they are recomputed."""

    def install(self, model: Any) -> None:
        self.layers = layers_of(model)
        for layer in self.layers:
            wrap_method(layer, "forward", _run_layer)

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        for layer in self.layers:  # Checkpointing may have been turned on since the last pass.
            if layer.gradient_checkpointing:
                stock = checkpoint_function(layer)
                if getattr(stock, "func", None) is not _checkpoint:
                    set_checkpoint_function(layer, functools.partial(_checkpoint, stock))
        return forward()


def _checkpoint(stock: Stock, function: Stock, *args: Any, **kwargs: Any) -> Any:
    run = current_run()
    again = None if run is None else ShardRun(run.ring)
    return stock(functools.partial(within, again, function), *args, **kwargs)


def _run_layer(layer: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of a layer that a checkpoint from outside transformers may call again."""
    if current_run() is not None:
        layer.ran_on_ring = True
    elif kwargs.get("ring") is not None:
        return within(ShardRun(kwargs["ring"]), stock, *args, **kwargs)
    elif not ModuleTracker().is_bw:
        layer.ran_on_ring = False
    elif getattr(layer, "ran_on_ring", False):
        raise ValueError(
            f"{type(layer).__name__} is being recomputed, and its model does not pass it the ring. "
            "Checkpoint with hf.save_memory(model, offload=False) instead."
        )
    return stock(*args, **kwargs)
