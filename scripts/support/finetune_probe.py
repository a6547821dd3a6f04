"""A few steps of a checkout's own `scripts/finetune.py`, watched through PyTorch's global hooks.

It imports nothing of this project, so that it also runs as a script on another checkout's path.
"""

import json
import runpy
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

_SAMPLED = 4096


class Steps(NamedTuple):
    """What the steps after the first took. On a CPU, the peaks are 0."""

    seconds: list[float]
    allocated: int
    reserved: int
    gradient: list[float]  # The first step's, of the start of the first layer's first matrix.
    library: str  # Where the package that ran lies.


class _Enough(BaseException):
    """It ends the run before its checkpoint and its export."""


def watch(script: Path, arguments: Sequence[str], steps: int, ready: Callable[[], object]) -> Steps:
    """Run `steps` steps after the first. `ready` is called once the model is about to compute."""
    ends: list[float] = []
    gradient: list[float] = []

    def before_computing(*_: Any) -> None:
        waiting.remove()
        ready()

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not ends:
            _, first, *_others = (x for x in optimizer.param_groups[0]["params"] if x.dim() == 2)
            gradient.extend(first.grad.flatten()[:_SAMPLED].tolist())
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            if not ends:
                torch.cuda.reset_peak_memory_stats()
        ends.append(time.perf_counter())
        if len(ends) > steps:
            raise _Enough

    with ExitStack() as stack, suppress(_Enough):
        waiting = stack.enter_context(register_module_forward_pre_hook(before_computing))
        stack.enter_context(register_optimizer_step_post_hook(after_step))
        runpy.run_path(str(script))["main"](arguments, standalone_mode=False)
    return Steps(
        seconds=torch.tensor(ends, dtype=torch.float64).diff().tolist(),
        allocated=torch.cuda.max_memory_allocated(),
        reserved=torch.cuda.max_memory_reserved(),
        gradient=gradient,
        library=str(sys.modules["ring_attention"].__file__),
    )


def _await_turn() -> None:
    if not sys.stdin.readline():
        sys.exit("The benchmark has ended.")


if __name__ == "__main__":
    # It loads its model at once, and computes after a line of input. Its last line is the result.
    script, steps, *arguments = sys.argv[1:]
    print("\n" + json.dumps(watch(Path(script), arguments, int(steps), _await_turn)))
