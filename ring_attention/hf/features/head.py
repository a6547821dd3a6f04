"""The head, deferred: in place of logits, its input and a record of what the model did to them.

A model's own `forward` runs as it is, and its head returns a `DeferredLogits`. That follows the
scaling, capping and trimming which the model applies, so no table of models is needed. Anything
else that would read the logits is seen as it happens, and is refused by name.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from ring_attention.hf.batch import IGNORE
from ring_attention.hf.context import ShardRun, Stock, current_run, within
from ring_attention.hf.features.feature import Feature, Forward
from ring_attention.hf.structure import Head, head_of
from ring_attention.nn.log_probs import linear_scores, log_probs_by_chunks
from ring_attention.nn.softmax import Softmax
from ring_attention.patching import (
    has_hooks,
    is_replaced,
    is_zero_partitioned,
    without_zero_init,
    wrap_call,
    wrap_method,
)
from ring_attention.ring import Ring


class HeadRequest:
    """A call's wish to do without whole logits. It travels as the keyword `head_request`.

    It is no dataclass, since FSDP2 would pass on a copy of one.
    """

    def __init__(
        self,
        model: Any,
        labels: Tensor | None = None,
        temperature: float = 1.0,
        statistics: bool = False,
    ) -> None:
        self.model_name, self.head = type(model).__name__, model.get_output_embeddings()
        self.vocabulary = getattr(model.config.get_text_config(), "vocab_size", 0)
        self.labels = labels  # With these it asks for their scores, and without for the loss.
        self.temperature, self.statistics = temperature, statistics
        self.scores: Tensor | None = None  # `(batch, n, columns)`. The run fills them in.

    def refusal(self, reason: str) -> ValueError:
        """The error for a model that needs its whole logits."""
        return ValueError(
            f"{self.model_name} {reason}, so its logits cannot be taken a chunk at a time. Call "
            "model(**shard), and use its loss or its logits."
        )


class DeferredHead(Feature):
    """With a `head_request`, the outputs have its labels' scores or nothing for logits."""

    def applies(self, model: Any) -> bool:
        """A classifier has few logits, which need no chunks."""
        head = head_of(model)
        return head is Head.CAUSAL or (
            head is Head.TOKENS and model.get_output_embeddings() is not None
        )

    def install(self, model: Any) -> None:
        self.is_followed: bool | None = None  # Only `RingTrainer` asks, so it is found out then.

    def can_defer(self, model: Any) -> bool:
        """Whether a request for the loss of a model with a stock `forward` would be granted."""
        loss = getattr(model.loss_function, "stock", model.loss_function)
        if loss is not ForCausalLMLoss or _obstacle(model.get_output_embeddings()):
            return False
        if self.is_followed is None:
            self.is_followed = _is_followed(model)
        return self.is_followed

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        request = run.inputs.pop("head_request", None)
        if request is None:
            return forward()
        _defer(request, run)
        return _without_logits(forward(), request)


def deferred_head_of(model: Any) -> DeferredHead | None:
    return next((x for x in model.ring_setup.features if isinstance(x, DeferredHead)), None)


def _obstacle(head: nn.Module | None) -> str | None:
    if head is None:
        return "has no get_output_embeddings()"
    if any(_is_sharded(part) for part in head.modules() if part is not head):
        return "has FSDP or ZeRO-3 units inside its head, which would gather for each chunk"
    if _is_sharded(head) and has_hooks(head):
        return "has hooks on a head that is an FSDP unit or under ZeRO-3"
    return None


@torch.compiler.disable
def _defer(request: HeadRequest, run: ShardRun) -> None:
    """Make the head return `DeferredLogits` during `run`."""
    if reason := _obstacle(request.head):
        raise request.refusal(reason)
    run.state["head_request"] = request
    wrap_call(request.head, _call_or_defer)
    if _is_sharded(request.head):
        wrap_method(request.head, "forward", _forward_or_work)


@torch.compiler.disable
def _without_logits(outputs: Any, request: HeadRequest) -> Any:
    if not hasattr(outputs, "to_tuple"):
        raise request.refusal("returns no ModelOutput")
    logits = outputs.get("logits")
    if not isinstance(logits, DeferredLogits):
        if logits is not None or request.labels is not None:
            raise request.refusal("makes its logits without calling its get_output_embeddings()")
        return outputs
    if request.labels is not None:
        request.scores = logits.scores(request.labels)
    return replace(outputs, logits=request.scores)


class _BackboneOutput(tuple[Tensor]):
    """Hidden states, by index or by name, and `None` for whatever else a backbone may return."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def _is_followed(model: Any) -> bool:
    """Try the model's `forward` on a copy that has no weights, and whose backbone does not run."""
    config = copy.deepcopy(model.config)
    config.get_text_config().output_router_logits = False
    stock = next(k for k in type(model).__mro__ if k.__module__.startswith("transformers."))
    try:
        with torch.device("meta"), without_zero_init():
            trial, ids = stock(config), torch.zeros(1, 2, dtype=torch.int64)
            request, run = HeadRequest(trial), ShardRun(Ring.alone(2))
            _defer(request, run)
            width = trial.get_input_embeddings().weight.shape[1]
            output = _BackboneOutput([torch.zeros(1, 2, width)])
            for part in trial.modules():
                if isinstance(part, PreTrainedModel) and request.head not in part.modules():
                    wrap_method(part, "forward", lambda *_, **__: output)
            trial.loss_function = lambda *_, **__: torch.zeros(())
            outputs = within(run, trial, input_ids=ids, labels=ids, return_dict=True)
    except Exception:  # Whole logits cost memory, but are always right.
        return False
    return isinstance(outputs.logits, DeferredLogits)


def _is_sharded(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule) or is_zero_partitioned(module)


def _call_or_defer(head: nn.Module, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    run = current_run()
    request = None if run is None else run.state.get("head_request")
    if request is None or request.head is not head or len(args) != 1 or kwargs:
        return stock(*args, **kwargs)
    return _deferred(request, *args)


@torch.compiler.disable
def _deferred(request: HeadRequest, hidden: Tensor) -> "DeferredLogits":
    device = hidden.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device)
    autocast = torch.get_autocast_dtype(device) if is_cast else None
    return DeferredLogits(request, hidden, autocast, dtype=autocast or hidden.dtype)


def _forward_or_work(_: nn.Module, stock: Any, /, *args: Any, work: Any = None, **kw: Any) -> Any:
    """The `forward` of a head that is an FSDP unit, whose weights are whole only in here."""
    return stock(*args, **kw) if work is None else work(stock, *args)


def unrounded(returned: Tensor, exact: Tensor) -> Tensor:
    """The value of `exact` on the graph of `returned`, which FSDP's `output_dtype` has rounded."""
    if returned.dtype == exact.dtype:
        return returned
    return exact.detach() + (returned - returned.detach()).nan_to_num()  # A score may be infinite.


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
    cast: torch.dtype | None = None  # The model's, if any. A head may return any dtype.
    transform: _Transform = field(default_factory=_Transform)

    @torch.compiler.disable
    def scores(self, labels: Tensor) -> Tensor:
        """The log-probability of each token's label, and any statistics, in a last dimension."""
        return self._through_head(functools.partial(self._score, labels, None))

    @torch.compiler.disable
    def loss(self, labels: Tensor, divisor: Tensor | float) -> Tensor:
        """The labels' summed cross-entropy, over `divisor`."""
        return self._through_head(functools.partial(self._score, labels, divisor))

    def _logits(self, head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        with self._autocasting():
            logits = within(None, head, hidden)
            return self.transform.apply(logits.to(self.cast or logits.dtype))

    def _autocasting(self) -> torch.autocast:
        return torch.autocast(self.hidden.device.type, self.autocast, self.autocast is not None)

    def _through_head(self, work: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """`work(forward, hidden)`, for which FSDP gathers the head's weights once."""
        head = self.request.head
        if not _is_sharded(head):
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
        temperature, statistics = self.request.temperature, self.request.statistics
        if isinstance(head, nn.Linear) and _is_plain(head) and (cap is None or cap > 0):
            parameters: tuple[Any, Any] = head.weight, head.bias
            weight, bias = (x if kept is None or x is None else x[:kept] for x in parameters)
            softmax = Softmax(scale * (cap or 1), cap, statistics).at(temperature)
            with self._autocasting():
                found = linear_scores(
                    hidden, weight, bias, labels, softmax, IGNORE, summed=divisor is not None
                )
        else:  # An adapter, a hook or quantised weights: the head's real code runs on each chunk.
            logits = functools.partial(self._logits, forward)
            found = log_probs_by_chunks(
                logits, hidden, labels, self.shape[-1], temperature, statistics
            )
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
        changes = None if kwargs else self._changes(name, args)
        if changes is None:
            raise self.request.refusal(_applies(name))
        return replace(self, **changes)

    def _changes(self, name: str, args: tuple[Any, ...]) -> dict[str, Any] | None:
        """The fields that a tensor method changes, or `None` if it cannot be followed."""
        transform = self.transform
        match name, args:
            case "contiguous", ():
                return {}
            case ("float", ()) | ("to", (torch.float32,)):
                return {"dtype": torch.float32, "cast": torch.float32}
            case "to", (torch.dtype() as dtype,) if dtype.is_floating_point:
                return {"dtype": dtype, "cast": dtype}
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
        raise self.request.refusal(_applies(name))

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", repr(function))
        if name in ("tanh", "mul", "div") and args and isinstance(args[0], cls):
            return args[0]._apply(name, *args[1:], **kwargs or {})
        run = current_run()
        assert run is not None, "deferred logits do not outlive their pass"
        raise run.state["head_request"].refusal(_applies(name))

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


def _is_plain(head: nn.Linear) -> bool:
    """Whether calling `head` is `linear(x, head.weight, head.bias)` on ordinary tensors."""
    return (
        type(head).forward is nn.Linear.forward
        and not is_replaced(head, "forward")
        and not has_hooks(head)
        and type(head.weight) in (Tensor, nn.Parameter)
    )
