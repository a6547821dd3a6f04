"""Time the sparse kernels on one GPU: selecting keys, and attention over a selection.

Each result is first checked against float64 on sampled queries. `support/sparse_cases.py` has the
shapes.
"""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ring_attention import Selection, attention
from ring_kernels import sparse_choice
from support import cudnn_sparse
from support.runner import Run, benchmark, seconds_option, several
from support.sparse_cases import CASES, Attending, AttentionInputs, Case, Selecting

TOLERANCE = 6e-3  # A result that is right to bf16's rounding lies well below this relative error.
SCORE_TOLERANCE = 1e-5  # Scores are fp32 sums of exact products.


def _backend(name: str, case: Case, device: torch.device) -> Any:
    if sparse_choice.unsupported_reason(name, device, case.features):
        return None
    if isinstance(case, Selecting):
        return sparse_choice.choose_selector(name, device, case.features)
    return sparse_choice.choose_sparse(name, device, case.features)


# Each gives a `Selector` or a `SparseBackend` for a case, or `None` if it has no such kernels.
CONTENDERS: dict[str, Callable[[Case, torch.device], Any]] = {
    name: functools.partial(_backend, name)
    for name in {**sparse_choice.SELECTORS, **sparse_choice.SPARSE_BACKENDS}
}
_DEFAULT = [name for name in CONTENDERS if name != "reference"]
CONTENDERS["cudnn"] = cudnn_sparse.contender


@benchmark(__doc__, CASES, devices=["cuda", "cpu"])
@several("--contender", "wanted", of=CONTENDERS, default=_DEFAULT, help="It may repeat.")
@seconds_option(0.1)
def main(run: Run, wanted: tuple[str, ...], seconds: float) -> None:
    run.each(lambda name: _measure(run, CASES[name], wanted, seconds))


def _measure(run: Run, case: Case, wanted: tuple[str, ...], seconds: float) -> None:
    inputs: Any = case.inputs(run.device)
    flops, by_name = case.flops(inputs), {}
    for name in wanted:
        if (kernels := CONTENDERS[name](case, run.device)) is None:
            continue
        passes, error = case.prepare(kernels, inputs)
        if error > (SCORE_TOLERANCE if isinstance(case, Selecting) else TOLERANCE):
            run.say(f"{name} is wrong by {error:.1e}.")
            run.fail(f"{name} is wrong")
            continue
        times = by_name[name] = _time(run, passes, seconds)
        figures: dict[str, float] = {}
        for kind, taken in times.items():
            figures |= {f"{kind}_ms": taken * 1e3, f"{kind}_TFLOP/s": flops[kind] / taken / 1e12}
        run.row(name, **figures, error=error)
    if {"cuda", "cudnn"} <= by_name.keys():
        for (kind, ours), target in zip(by_name["cuda"].items(), case.over_cudnn, strict=True):
            run.require(f"{kind} speed over cuDNN", by_name["cudnn"][kind] / ours, at_least=target)
    if isinstance(case, Attending) and case.speedup is not None:
        times = _time(run, _whole_calls(inputs), seconds)
        run.row("attention()", **{f"{name}_ms": taken * 1e3 for name, taken in times.items()})
        run.require("speed over dense", times["dense"] / times["sparse"], at_least=case.speedup)


def _whole_calls(inputs: AttentionInputs) -> dict[str, Callable[[], object]]:
    """Both passes of `attention()` on its default backends, with the selection and without."""
    q, keys, dout = inputs
    leaves = [x.detach().requires_grad_() for x in (q, keys.k, keys.v)]

    def both_passes(selected: Selection | None) -> None:
        torch.autograd.grad(attention(*leaves, selected=selected, causal=True), leaves, dout)

    chosen = Selection(keys.indices, keys.block, distinct=True)  # As `select_keys` gives it.
    both_passes(chosen)
    both_passes(None)
    return {"dense": lambda: both_passes(None), "sparse": lambda: both_passes(chosen)}


def _time(run: Run, calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Each warm call's seconds. One that alone lasts `seconds` is timed once."""
    times = {}
    for name, call in calls.items():
        torch.get_device_module(run.device).synchronize()
        start = time.perf_counter()
        call()
        torch.get_device_module(run.device).synchronize()
        times[name] = time.perf_counter() - start
    return times | run.time({x: call for x, call in calls.items() if times[x] < seconds}, seconds)


if __name__ == "__main__":
    main()
