"""The scalar options of a call, each declared once.

The operators' schema, the key of the job cache, the fields that ranks compare and the kernels'
`Settings` all follow from `Options`. To add an option, declare it here, pass it on in
`attention()`, and give `Settings` a field of the same name for the backends to read.
"""

import math
import numbers
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from ring_kernels.contract import Settings

NO_DROPOUT = 0.0  # As a default, this very object is known without a check.


class OptionRule(NamedTuple):
    """How an option is treated on its way to the kernels."""

    read: Callable[[str, Any], Any]  # From a name and a user's value to the checked value.
    compared: bool = True  # Whether all ranks of a ring must give the same value.
    label: str | None = None  # What an error about ranks that disagree calls it, if not its name.


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool)


def _flag(name: str, value: Any) -> bool:
    return bool(value)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}. Pass a string.")
    return value


def _integer(name: str, value: Any) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} is {value!r}. Pass an integer, or None.")
    return int(value)


def _positive_integer(name: str, value: Any) -> int:
    if not is_integer(value) or value < 1:
        raise ValueError(f"{name} is {value!r}. Pass a positive integer, or None.")
    return int(value)


def _number(name: str, value: Any) -> float:
    if not isinstance(value, (int, float, numbers.Real)) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}. Pass a Python number, or None.")
    if not -math.inf < float(value) < math.inf:
        raise ValueError(f"{name} is {value!r}. Pass a finite number, or None.")
    if not value:
        return 0.0  # Never -0.0, which is the same cache key but which ranks would tell apart.
    if not 1e-15 <= abs(float(value)) <= 1e15:  # The ratio of two such numbers must fit in fp32.
        raise ValueError(f"{name} is {value!r}. Pass a size from 1e-15 to 1e15, or None.")
    return float(value)


def _positive_number(name: str, value: Any) -> float:
    number = _number(name, value)
    if number <= 0:
        raise ValueError(f"{name} is {value!r}. Pass a positive number, or None.")
    return number


def _probability(name: str, value: Any) -> float:
    if not isinstance(value, (int, float, numbers.Real)) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}. Pass a Python number.")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} is {value!r}. Pass a probability from 0 to 1.")
    return abs(float(value))  # Never -0.0.


class Options(NamedTuple):
    """The scalar arguments of `attention()` and `decode()`, checked."""

    causal: Annotated[bool, OptionRule(_flag)] = False
    window_left: Annotated[int | None, OptionRule(_integer)] = None
    window_right: Annotated[int | None, OptionRule(_integer)] = None
    scale: Annotated[float | None, OptionRule(_number)] = None
    softcap: Annotated[float | None, OptionRule(_positive_number)] = None
    dropout: Annotated[float, OptionRule(_probability)] = NO_DROPOUT
    # These three change how a rank computes its share, but not what it sends or expects.
    backend: Annotated[str, OptionRule(_text, compared=False)] = "auto"
    bucket_size: Annotated[int | None, OptionRule(_positive_integer, compared=False)] = None
    deterministic: Annotated[bool, OptionRule(_flag, compared=False)] = False
    # A rank that records no graph would later miss the backward pass. No tensor shows that inside
    # an operator, so it travels as an option.
    needs_grad: Annotated[bool, OptionRule(_flag, label="whether gradients are needed")] = False


_RULES: dict[str, OptionRule] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
}
_DEFAULTS = dict(Options._field_defaults)


def read_options(**given: Any) -> Options:
    """Check a user's values. `None` stands for an option's default."""
    checked = {}
    for name, value in given.items():
        if value is not None and value is not _DEFAULTS[name]:
            checked[name] = _RULES[name].read(name, value)
    return Options(**checked)


def compared_options(options: Options) -> dict[str, object]:
    """The options that all ranks must share, under the names that an error gives them."""
    return {
        rule.label or name: getattr(options, name) for name, rule in _RULES.items() if rule.compared
    }


def is_deterministic(options: Options) -> bool:
    return options.deterministic or torch.are_deterministic_algorithms_enabled()


def kernel_settings(options: Options, head_size: int) -> Settings:
    """The options that `Settings` names. The scale's sign is left to `apply_sign`."""
    values = {name: value for name, value in options._asdict().items() if name in Settings._fields}
    values["scale"] = head_size**-0.5 if options.scale is None else abs(options.scale) or 1.0
    values["deterministic"] = is_deterministic(options)
    return Settings(**values)


def apply_sign(x: Tensor, options: Options) -> Tensor:
    """Queries, or their gradient, times the sign of the scale. Kernels take a positive scale."""
    if options.scale is None or options.scale > 0:
        return x
    return x * (-1 if options.scale < 0 else 0)
