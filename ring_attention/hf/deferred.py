"""Logits that are not computed: the head's input, and a record of what the model did to them.

A model's own `forward` runs as it is, and its head returns a `DeferredLogits`. That follows the
scaling, capping and trimming which the model applies, so no table of models is needed. Anything
else that would read the logits is seen as it happens, and is refused by name.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ring_attention.hf.private_hooks import has_hooks, is_replaced, wrap_call, wrap_method
from ring_attention.hf.running import HeadRequest, current_run, within
from ring_attention.hf.tokens import IGNORE
from ring_attention.nn.log_probs import log_probs_by_chunks, token_log_probs


def defer_head(model: Any, request: HeadRequest) -> None:
    """Make the head of `model` return `DeferredLogits` in the run that `request` belongs to."""
    head = model.get_output_embeddings()
    if head is None:
        request.cannot("has no get_output_embeddings()")
    elif any(_is_sharded(part) for part in head.modules() if part is not head):
        request.cannot("has FSDP units inside its head, which would gather for each chunk")
    elif _is_sharded(head) and has_hooks(head):
        request.cannot("has hooks on a head that is an FSDP unit")
    else:
        request.head, request.vocabulary = head, model.config.get_text_config().vocab_size
        wrap_call(head, _call_or_defer)
        if _is_sharded(head):
            wrap_method(head, "forward", _forward_or_work)


def _is_sharded(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule)


def _call_or_defer(head: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    run = current_run()
    request = None if run is None else run.request
    if request is None or request.head is not head or len(args) != 1 or kwargs:
        return stock(*args, **kwargs)
    return _deferred(request, *args)


@torch.compiler.disable
def _deferred(request: HeadRequest, hidden: Tensor) -> "DeferredLogits":
    device = hidden.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return DeferredLogits(request, hidden, autocast, dtype=autocast or hidden.dtype)


def _forward_or_work(_: nn.Module, stock: Any, /, *args: Any, work: Any = None, **kw: Any) -> Any:
    """The `forward` of a head that is an FSDP unit, whose weights are whole only in here."""
    return stock(*args, **kw) if work is None else work(stock, *args)


def unrounded(returned: Tensor, exact: Tensor) -> Tensor:
    """The value of `exact` on the graph of `returned`, which FSDP's `output_dtype` has rounded."""
    if returned.dtype == exact.dtype:
        return returned
    return exact.detach() + (returned - returned.detach())


class _Transform(NamedTuple):
    """From a head's output `x` to `scale * x`, or with a cap to `cap * tanh(scale * x)`."""

    scale: float = 1.0
    cap: float | None = None
    kept: int | None = None  # The vocabulary without its padding.

    def times(self, factor: float) -> "_Transform":
        if self.cap is None:
            return self._replace(scale=self.scale * factor)
        return self._replace(cap=self.cap * factor)

    def apply(self, x: Tensor) -> Tensor:
        x = x if self.kept is None else x[..., : self.kept]
        x = x if self.scale == 1 else x * self.scale
        return x if self.cap is None else x.tanh() * self.cap


def _operator(name: str) -> Callable[..., Any]:
    return lambda logits, *args: logits._apply(name, *args)


@dataclass(eq=False)
class DeferredLogits:
    """It stands for a tensor of `(batch, n, vocabulary)`."""

    request: HeadRequest
    hidden: Tensor
    autocast: torch.dtype | None  # As it was when the head was called.
    dtype: torch.dtype
    transform: _Transform = field(default_factory=_Transform)
    computed: Tensor | None = None  # Where the request lets logits be whole after all.

    @torch.compiler.disable
    def log_probs(self, labels: Tensor) -> Tensor:
        """The log-probability of each token's label, or 0."""
        return self._through_head(functools.partial(self._score, labels, None))

    @torch.compiler.disable
    def loss(self, labels: Tensor, divisor: Tensor | float) -> Tensor:
        """The labels' summed cross-entropy, over `divisor`."""
        return self._through_head(functools.partial(self._score, labels, divisor))

    @torch.compiler.disable
    def whole(self, reason: str) -> Tensor:
        """The logits themselves, if the request allows that. `reason` is what the model does."""
        self.request.cannot(reason)
        if self.computed is None:
            assert self.request.head is not None
            self.computed = self._logits(self.request.head, self.hidden)
        return self.computed

    def _logits(self, head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        with self._autocasting():
            return self.transform.apply(within(None, head, hidden).to(self.dtype))

    def _autocasting(self) -> torch.autocast:
        return torch.autocast(self.hidden.device.type, self.autocast, self.autocast is not None)

    def _through_head(self, work: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """`work(forward, hidden)`, for which FSDP gathers the head's weights once."""
        head = self.request.head
        assert head is not None
        if not _is_sharded(head) or self.computed is not None:
            return work(head, self.hidden)
        results: list[Tensor] = []

        def keep(forward: Any, hidden: Tensor) -> Tensor:
            results.append(work(forward, hidden))
            return results[0]

        return unrounded(head(self.hidden, work=keep), results[0])

    def _score(
        self, labels: Tensor, divisor: Tensor | float | None, forward: Any, hidden: Tensor
    ) -> Tensor:
        head, (scale, cap, kept) = self.request.head, self.transform
        if self.computed is not None:
            found = log_probs_by_chunks(lambda x: x, self.computed, labels, self.shape[-1])
        elif isinstance(head, nn.Linear) and _is_plain(head) and (cap is None or cap > 0):
            weight, bias = (x if kept is None or x is None else x[:kept] for x in _weights(head))
            with self._autocasting():
                found = token_log_probs(
                    hidden,
                    weight,
                    labels,
                    bias=bias,
                    scale=scale * (cap or 1),
                    softcap=cap,
                    ignore_index=IGNORE,
                    reduction="none" if divisor is None else "sum",
                )
        else:  # An adapter, a hook or quantised weights: the head's real code runs on each chunk.
            logits = functools.partial(self._logits, forward)
            found = log_probs_by_chunks(logits, hidden, labels, self.shape[-1])
        if divisor is None:
            return found
        return -found.sum() / (divisor.to(found.device) if torch.is_tensor(divisor) else divisor)

    # What follows makes it pass for a tensor in the model's `forward`.

    @property
    def shape(self) -> torch.Size:
        """That of the logits."""
        width = getattr(self.request.head, "out_features", self.request.vocabulary)
        return torch.Size([*self.hidden.shape[:-1], min(width, self.transform.kept or width)])

    @property
    def device(self) -> torch.device:
        """That of the head's input."""
        return self.hidden.device

    @torch.compiler.disable
    def _apply(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """The result of the tensor method `name`."""
        changes = None if kwargs or self.computed is not None else self._changes(name, args)
        if changes is not None:
            return replace(self, **changes)
        args, kwargs = _computed((args, kwargs), name)
        return getattr(self.whole(_applies(name)), name)(*args, **kwargs)

    def _changes(self, name: str, args: tuple[Any, ...]) -> dict[str, Any] | None:
        """The fields that a tensor method changes, or `None` if it cannot be followed."""
        transform = self.transform
        match name, args:
            case "contiguous", ():
                return {}
            case ("float", ()) | ("to", (torch.float32,)):
                return {"dtype": torch.float32}
            case "to", (torch.dtype() as dtype,) if dtype.is_floating_point:
                return {"dtype": dtype}
            case (("mul" | "__mul__" | "__rmul__"), (int() | float() as factor,)):
                return {"transform": transform.times(factor)}
            case (("div" | "__truediv__"), (int() | float() as divisor,)) if divisor:
                return {"transform": transform.times(1 / divisor)}
            case "tanh", () if transform.cap is None:
                return {"transform": transform._replace(cap=1.0)}
            case "__getitem__", ((dots, slice(start=None, stop=int() as stop, step=None)),) if (
                dots is Ellipsis and 0 < stop <= self.shape[-1]
            ):
                return {"transform": transform._replace(kept=stop)}
        return None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if callable(getattr(Tensor, name)):
            return functools.partial(self._apply, name)
        return getattr(self.whole(_applies(name)), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", repr(function))
        if name in ("tanh", "mul", "div") and args and isinstance(args[0], cls):
            return args[0]._apply(name, *args[1:], **kwargs or {})
        args, kwargs = _computed((args, kwargs or {}), name)
        return function(*args, **kwargs)

    __mul__ = _operator("__mul__")
    __rmul__ = _operator("__rmul__")
    __truediv__ = _operator("__truediv__")
    __add__ = _operator("__add__")
    __radd__ = _operator("__radd__")
    __sub__ = _operator("__sub__")
    __rsub__ = _operator("__rsub__")
    __pow__ = _operator("__pow__")
    __neg__ = _operator("__neg__")
    __getitem__ = _operator("__getitem__")
    __setitem__ = _operator("__setitem__")


def _applies(name: str) -> str:
    return f"applies {name.strip('_')} to its logits"


def _computed(x: Any, name: str) -> Any:
    """The arguments `x` of the function `name`, with whole logits for deferred ones."""
    if type(x) in (list, tuple):
        return type(x)(_computed(part, name) for part in x)
    if type(x) is dict:
        return {key: _computed(part, name) for key, part in x.items()}
    return x.whole(_applies(name)) if isinstance(x, DeferredLogits) else x


def _weights(head: nn.Linear) -> tuple[Any, Any]:
    return head.weight, head.bias


def _is_plain(head: nn.Linear) -> bool:
    """Whether calling `head` is `linear(x, head.weight, head.bias)` on ordinary tensors."""
    return (
        type(head).forward is nn.Linear.forward
        and not is_replaced(head, "forward")
        and not has_hooks(head)
        and type(head.weight) in (Tensor, nn.Parameter)
    )
