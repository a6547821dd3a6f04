"""A trainer's reward functions, each called once for a completion, on one of the ranks."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from accelerate.utils import gather_object

from ring_attention.hf.trainer.whole_batches import running
from ring_attention.ring import Ring


class _Part(NamedTuple):
    """What a function returned and logged for one rank's completions."""

    rewards: list[float | None]
    columns: dict[str, list[Any]]
    metrics: dict[str, list[float]]


def spread_over_ranks(
    trainer: Any, function: Callable[..., Any], group_size: Callable[[], int]
) -> Callable[..., list[float | None]]:
    """`function`, for which each rank takes whole groups. It may be slow, or random."""

    def rewards(log_extra: Any, log_metric: Any, **inputs: Any) -> list[float | None]:
        everyone, size, rows = Ring(0), group_size(), len(inputs["prompts"])
        shares = (everyone.rank, everyone.rank + 1)
        start, end = (rows // size * share // everyone.size * size for share in shares)
        own = {name: x[start:end] if isinstance(x, list) else x for name, x in inputs.items()}
        with everyone.checked(), running(None):
            found = [_call(trainer, function, own)] if start < end else []
        everyone.agree("a trainer's reward function", {})
        parts: list[_Part] = gather_object(found)
        _log(parts, log_extra, log_metric)
        return [reward for part in parts for reward in part.rewards]

    return rewards


def _call(trainer: Any, function: Callable[..., Any], inputs: dict[str, Any]) -> _Part:
    part = _Part([], {}, {})
    found = function(
        **inputs,
        log_extra=lambda name, values: part.columns.setdefault(name, []).extend(values),
        log_metric=lambda name, value: part.metrics.setdefault(name, []).append(float(value)),
    )
    if inspect.iscoroutine(found):
        found = asyncio.run_coroutine_threadsafe(found, trainer.async_loop).result()
    part.rewards.extend(None if reward is None else float(reward) for reward in found)
    return part


def _log(parts: list[_Part], log_extra: Any, log_metric: Any) -> None:
    """A rank's mean counts by its number of completions."""
    for name in sorted({name for part in parts for name in part.columns}):
        for part in parts:
            log_extra(name, part.columns.get(name, [None] * len(part.rewards)))
    for name in sorted({name for part in parts for name in part.metrics}):
        logged = [(part.metrics[name], len(part.rewards)) for part in parts if name in part.metrics]
        total = sum(rows * sum(values) / len(values) for values, rows in logged)
        log_metric(name, total / sum(rows for _, rows in logged))
