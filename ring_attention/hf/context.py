"""The forward pass that this thread is in. transformers drops keywords, so parts look it up."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ring_attention.patching import wrap_function
from ring_attention.ring import Ring

if TYPE_CHECKING:
    from ring_attention.hf.features.feature import Feature
    from ring_attention.hf.generation.cache import ShardedCache

Stock = Callable[..., Any]  # A function or a method as it was before it was wrapped.

# The names avoid the word "flash", which transformers reserves for its own implementations.
IMPLEMENTATION = "ring_attention"
REQUIRED = "ring_attention_required"  # The same attention, with `require_ring=True`.
OUR_ATTENTIONS = IMPLEMENTATION, REQUIRED


@dataclass
class Setup:
    """What `enable` found out about a model. It is kept on it as `ring_setup`."""

    features: tuple["Feature", ...] = ()
    parameters: tuple[str, ...] = ()  # Those of its `forward`, in order.
    takes_use_cache: bool = False
    has_stock_forward: bool = True  # Another library's may take its loss in a way of its own.
    has_users_forward: bool = False  # It may pass on other tokens than those that it got.
    is_text_only: bool = False  # Otherwise its masks may have blocks for images.


@dataclass
class ShardRun:
    """One forward pass on a shard, or the recomputation of one of its layers."""

    ring: Ring
    inputs: dict[str, Any] = field(default_factory=dict)  # The keywords that the model will get.
    setup: Setup = field(default_factory=Setup)
    cache: "ShardedCache | None" = None  # That of `generate`.
    backbone_output: Callable[[], Any] | None = None  # If set, the backbone returns it at once.
    state: dict[str, Any] = field(default_factory=dict)  # What features note during the pass.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scope: ShardRun | Setup | None = None  # A pass without a ring has only a setup.


_thread = _Thread()


def current_run() -> ShardRun | None:
    return _thread.scope if isinstance(_thread.scope, ShardRun) else None


def current_setup() -> Setup | None:
    """That of the enabled model that is running, with or without a ring."""
    return _thread.scope.setup if isinstance(_thread.scope, ShardRun) else _thread.scope


def within(scope: ShardRun | Setup | None, function: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` as a part of a pass, or with `None` of no pass."""
    outer, _thread.scope = _thread.scope, scope
    try:
        return function(*args, **kwargs)
    finally:
        _thread.scope = outer


def divert(source: ModuleType, name: str, on_ring: Callable[..., Any]) -> None:
    """While a shard runs, turn calls of a model file's function into `on_ring(run, stock, ...)`.

    All other calls, as those of a model that was not enabled, go to the function as before.
    """
    wrap_function(source, name, functools.partial(_diverted, on_ring))


def _diverted(on_ring: Callable[..., Any], stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    run = current_run()
    if run is None:
        return stock(*args, **kwargs)
    return within(None, on_ring, run, stock, *args, **kwargs)
