"""A record of the operators that a training step runs, and of how long their results live.

Nothing is computed: whatever comes of a weight is a fake tensor, which has a shape and no values.
Ids, labels and positions stay real, so code that branches on them runs as it would.
"""

import weakref
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode

from ring_attention.planning.schedule import Load
from ring_attention.runtime import operators
from ring_attention.runtime.call import unflatten
from ring_attention.torch_internals import TorchDispatchMode

_aten = torch.ops.aten
_PRODUCTS = _aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten._grouped_mm
_NO_TRAFFIC = _aten.empty, _aten.empty_like, _aten.new_empty, _aten._unsafe_view


@dataclass(eq=False)
class Allocation:
    """The storage of a result. Its times are indices of operations."""

    nbytes: int
    shape: torch.Size
    made: int
    freed: int | None = None


class Access(NamedTuple):
    """An operation's use of one tensor."""

    allocation: Allocation
    nbytes: int


class Attention(NamedTuple):
    """The sizes and the window of a call of `attention()`."""

    load: Load
    window: tuple[int | None, int | None]


class Operation(NamedTuple):
    """One call of an operator that reads or writes memory."""

    phase: Hashable
    reads: list[Access]
    writes: list[Access]
    flops: int  # Of a matrix product.
    itemsize: int  # Of its first result.
    attention: Attention | None
    is_backward: bool  # Whether it is attention's backward pass.
    sums_gradients: bool  # Autograd does that in place, but not under a dispatch mode.


class Recorder(TorchDispatchMode):
    """Set `phase` to name the operations that follow. `weights` may be expanded from one value."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.phase: Hashable = None
        self.operations: list[Operation] = []
        self.allocations: list[Allocation] = []  # The weights are not among them.
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        with self._fake:
            self._weights = {id(x): torch.empty(x.shape, dtype=x.dtype) for x in weights}
        self._known = weakref.WeakKeyDictionary[torch.UntypedStorage, Allocation]()
        for x in self._weights.values():
            self._known[x.untyped_storage()] = Allocation(x.nbytes, x.shape, made=-1)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._with_fake_weights(args), kwargs or {}
        inputs = [*_tensors(args), *_tensors(kwargs.values())]
        if inputs and not any(isinstance(x, FakeTensor) for x in inputs):
            return func(*args, **kwargs)
        with self._fake:
            results = _as_on_a_gpu(func, args, kwargs)
        if not inputs and not any(x.is_floating_point() for x in _tensors([results])):
            return func(*args, **kwargs)  # It makes indices or flags.
        if not func.is_view:
            self._record(func, args, inputs, list(_tensors([results])))
        return results

    def _with_fake_weights(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._with_fake_weights(item) for item in value]
        return self._weights.get(id(value), value)

    def _record(self, func: Any, args: Any, inputs: list[Tensor], results: list[Tensor]) -> None:
        for x in results:
            if isinstance(x, FakeTensor) and (storage := x.untyped_storage()) not in self._known:
                made = self._known[storage] = Allocation(
                    storage.nbytes(), x.shape, len(self.operations)
                )
                self.allocations.append(made)
                weakref.finalize(storage, self._free, made)
        if not results:
            return
        moves = func.overloadpacket not in _NO_TRAFFIC
        operation = Operation(
            phase=self.phase,
            reads=self._accesses(inputs if moves else []),
            writes=self._accesses(results if moves else []),
            flops=_flops(inputs) if func.overloadpacket in _PRODUCTS else 0,
            itemsize=results[0].itemsize,
            attention=_attention(func, args),
            is_backward=func is operators.backward,
            sums_gradients=func is _aten.add.Tensor and not torch.is_grad_enabled(),
        )
        self.operations.append(operation)

    def _free(self, allocation: Allocation) -> None:
        allocation.freed = len(self.operations)

    def _accesses(self, tensors: list[Tensor]) -> list[Access]:
        found = ((x, self._known.get(x.untyped_storage())) for x in tensors)
        return [Access(known, min(x.nbytes, known.nbytes)) for x, known in found if known]


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _as_on_a_gpu(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func is operators.forward:  # Only the CPU's backend keeps its output in fp32.
        out, *others = func(*args, **kwargs)
        return out.to(unflatten(args).tensors.q.dtype), *others
    if func.overloadpacket is _aten._grouped_mm:  # Its fake takes 16 bits alone.
        left, right, *others = args
        return func(left.bfloat16(), right.bfloat16(), *others, **kwargs).to(left.dtype)
    return func(*args, **kwargs)


def _flops(inputs: list[Tensor]) -> int:
    """A bias comes before the two factors, and the offsets of groups are integers."""
    *_, left, right = (x for x in inputs if x.is_floating_point())
    return 2 * left.numel() * right.shape[-1]


def _attention(func: Any, args: Any) -> Attention | None:
    if func not in (operators.forward, operators.backward):
        return None
    call = unflatten(args[-len(operators.forward._schema.arguments) :])
    q, v, options = call.tensors.q, call.tensors.v, call.options
    (batch, _, heads, d), (_, _, kv_heads, dv) = q.shape, v.shape
    load = Load(batch, heads, kv_heads, d, dv, q.itemsize)
    return Attention(load, (options.window_left, options.window_right))
