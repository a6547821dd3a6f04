"""Every place at which the adapter reaches into transformers where it offers no hook.

Each either works or raises an error that names what this version of transformers lacks.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

import transformers
from torch import nn

from ring_attention.hf.running import ShardRun, current_run, within

_AROUND = "_ring_attention_around"  # On a module: for each wrapped method, what it was before.
_DIVERTED = "_ring_attention_diverted"
_REPLICATE = "_replicate_for_data_parallel"
_FSDP = "torch.distributed.fsdp"


def lacking(what: str) -> ValueError:
    return ValueError(
        f"In transformers {transformers.__version__}, {what}, so this model cannot run on a ring. "
        "Install transformers 5.17 or 5.27, on which the adapter is tested."
    )


def source_of(module: nn.Module) -> ModuleType:
    """The file that defines the class of `module`, past the subclass that FSDP2 gives it."""
    kind = next(k for k in type(module).__mro__ if not k.__module__.startswith("torch.distributed"))
    return sys.modules[kind.__module__]


def wrap_method(module: nn.Module, name: str, around: Callable[..., Any]) -> None:
    """Turn this one module's `name(...)` into `around(module, stock, ...)`, once.

    Hooks would not do: peft calls `forward` itself, and an interrupt would skip their cleaning up.
    """
    if is_wrapped(module, name):
        return
    vars(module).setdefault(_AROUND, {})[name] = _own_method(module, name)

    # It holds no reference to `module`, so that a deep copy's method runs the copy.
    @functools.wraps(getattr(type(module), name))
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        stock = getattr(self, _AROUND)[name]
        if stock is None:  # It is looked up now, since FSDP2 changes a module's class.
            stock = functools.partial(getattr(type(self), name), self)
        return around(self, stock, *args, **kwargs)

    setattr(module, name, MethodType(method, module))
    vars(module)[_REPLICATE] = MethodType(_replicate_for_data_parallel, module)


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies a module's attributes, and so methods that are bound to it."""
    replica = getattr(type(module), _REPLICATE)(module)
    for name in (*vars(module)[_AROUND], _REPLICATE):
        method = vars(module).get(name)
        if isinstance(method, MethodType) and method.__self__ is module:
            vars(replica)[name] = MethodType(method.__func__, replica)
    return replica


def wrap_call(module: nn.Module, around: Callable[..., Any]) -> None:
    """`wrap_method` for the whole of `module(...)`, its hooks included."""
    wrap_method(module, "_call_impl", around)


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` runs any hooks but FSDP2's."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return any(_is_users(hook) for kind in kinds for hook in getattr(module, kind).values())


def takes_input_as_given(module: nn.Module) -> bool:
    """Whether neither a hook nor a `forward` from elsewhere can change what `module` is passed."""
    return has_stock_forward(module) and not any(map(_is_users, module._forward_pre_hooks.values()))


def _is_users(hook: Callable[..., Any]) -> bool:
    return not (getattr(hook, "__module__", None) or "").startswith(_FSDP)


def forget_preparation(model: nn.Module) -> None:
    """accelerate marks a model that it prepares for evaluation, and then never wraps it in DDP."""
    vars(model).pop("_is_accelerate_prepared", None)


def before_any_model_runs(check: Callable[[Any, dict[str, Any]], None]) -> None:
    """Call `check(model, keywords)` whenever a transformers model is called. It is set once."""
    if "__call__" in vars(transformers.PreTrainedModel):
        return

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        check(self, kwargs)
        return super(transformers.PreTrainedModel, self).__call__(*args, **kwargs)  # type: ignore[misc]

    transformers.PreTrainedModel.__call__ = call  # type: ignore[assignment]


def is_wrapped(module: nn.Module, name: str) -> bool:
    return name in vars(module).get(_AROUND, ()) and _own_method(module, name) is not None


def has_stock_forward(model: nn.Module) -> bool:
    """Whether no other library has replaced the `forward` of `model` or of its class."""
    is_theirs = type(model).forward.__module__.startswith(("transformers.", "torch.nn."))
    return is_theirs and not is_replaced(model, "forward")


def is_replaced(module: nn.Module, name: str) -> bool:
    """Whether `module` has a method `name` of its own, other than ours."""
    own = vars(module)[_AROUND][name] if is_wrapped(module, name) else _own_method(module, name)
    return own is not None


def _own_method(module: nn.Module, name: str) -> Any:
    """What `module` has in place of its class's method. Unpickling turns ours back into that."""
    method = vars(module).get(name)
    return None if getattr(method, "__func__", None) is getattr(type(module), name) else method


def divert(source: ModuleType, name: str, on_ring: Callable[..., Any]) -> None:
    """While a shard runs, turn calls of a model file's function into `on_ring(run, stock, ...)`.

    All other calls, as those of a model that was not enabled, go to the function as before.
    """
    target = getattr(source, name)
    # Where the `kernels` package is installed, it has made the function a module.
    owner, attribute = (target, "forward") if isinstance(target, nn.Module) else (source, name)
    stock = getattr(owner, attribute)
    if getattr(stock, _DIVERTED, False):
        return

    @functools.wraps(stock)
    def diverted(*args: Any, **kwargs: Any) -> Any:
        run = current_run()
        if run is None:
            return stock(*args, **kwargs)
        return within(None, on_ring, run, stock, *args, **kwargs)

    setattr(diverted, _DIVERTED, True)
    setattr(owner, attribute, diverted)


def checkpoint_layers(model: Any, **options: Any) -> None:
    """Turn on transformers' checkpointing. 5.17 has only the name that later versions deprecate."""
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False, **options})


def recompute_within_the_run(layer: nn.Module) -> None:
    """Make transformers' checkpointing of `layer` recompute it as a part of its own run."""
    if not getattr(layer, "gradient_checkpointing", False):
        return
    checkpoint = getattr(layer, "_gradient_checkpointing_func", None)
    if checkpoint is None:
        raise lacking("checkpointed layers have no _gradient_checkpointing_func")
    if getattr(checkpoint, "func", None) is not _checkpoint_within:
        vars(layer)["_gradient_checkpointing_func"] = functools.partial(
            _checkpoint_within, checkpoint
        )


def _checkpoint_within(
    checkpoint: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    run = current_run()
    again = None if run is None else ShardRun(run.ring, {})
    return checkpoint(functools.partial(within, again, function), *args, **kwargs)


def mask_term(function: Callable[..., Any]) -> tuple[str, dict[str, Any]]:
    """The name of the function of `masking_utils` that made a mask function, and its arguments."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return "a function of its own", {}
    cells = inspect.getclosurevars(function).nonlocals
    return function.__qualname__.partition(".")[0], dict(cells)
