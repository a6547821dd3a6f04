"""How the kernels' benchmarks time contenders on one GPU.

An H100 is limited by power, so work timed right after slower work looks up to 20% faster. Each
contender therefore first runs untimed for as long as it is then timed, in shuffled rounds.
"""

import math
import random
import statistics
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

Name = TypeVar("Name")


def measure(
    contenders: Mapping[Name, Callable[[], object]], seconds: float = 0.25, rounds: int = 3
) -> dict[Name, float]:
    """Each contender's seconds a call: the median of `rounds` runs of about `seconds` each."""
    repeats = {}
    for name, run in contenders.items():
        run()
        repeats[name] = math.ceil(seconds / _seconds_a_call(run, 2))

    times: dict[Name, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            for _ in range(repeats[name]):
                contenders[name]()
            times[name].append(_seconds_a_call(contenders[name], repeats[name]))
    return {name: statistics.median(found) for name, found in times.items()}


def _seconds_a_call(run: Callable[[], object], repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / repeats
