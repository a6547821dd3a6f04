"""Time the steps of a causal ring on one GPU while they leave multiprocessors to transfers."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import click
import torch

from ring_kernels.band import Band
from ring_kernels.choice import choose
from ring_kernels.contract import Block, Carry, Features, Gradients, Partial, Saved, Settings
from support.runner import Run, benchmark, seconds_option

HEAD_SIZE = 128
PASSES = ("forward", "backward")


class StepCase(NamedTuple):
    queries: int
    keys: range  # With `causal`, their positions among the queries'.
    causal: bool = False
    heads: int = 32
    kv_heads: int = 8
    accumulates: bool = True  # Whether results are added in fp32, as amid a ring, or rounded.

    def band(self) -> Band:
        ends = torch.full((self.queries,), len(self.keys))
        if self.causal:
            ends = (torch.arange(1, self.queries + 1) - self.keys.start).clamp(0, len(self.keys))
        return Band(torch.stack([0 * ends, ends])[None].int(), len(self.keys))

    def passes(self, spare_sms: int, device: torch.device) -> dict[str, Callable[[], object]]:
        """The forward and the backward step, as calls to time."""
        kernels = choose("cuda", device, Features(torch.bfloat16, HEAD_SIZE, HEAD_SIZE))
        q, dout, k, v = _inputs(self, device)
        block, settings = Block(k, v, None, self.band(), spare_sms), Settings(HEAD_SIZE**-0.5)
        dtype = torch.float32 if self.accumulates else q.dtype
        lse = q.new_empty((1, self.heads, self.queries), dtype=torch.float32)
        result = Partial(torch.empty_like(q, dtype=dtype), lse)
        kernels.forward(q, block, settings, Carry(), result)
        saved = Saved(q, result.out.to(q.dtype), lse.clone(), dout, None)
        backward = kernels.Backward(saved, settings)
        packed = q.new_zeros((len(self.keys), 1, self.kv_heads, 2 * HEAD_SIZE), dtype=dtype)
        dk, dv = packed.transpose(0, 1).chunk(2, -1)
        carry = Carry(*result) if self.accumulates else Carry()
        return {
            "forward": lambda: kernels.forward(q, block, settings, carry, result),
            "backward": lambda: backward.step(
                block, dtype, False, Gradients(dk, dv, self.accumulates)
            ),
        }


def _ring_steps(tokens: int) -> dict[str, StepCase]:
    half = tokens // 2
    return {
        f"{tokens}x{half}": StepCase(tokens, range(half)),
        f"{half}x{tokens}": StepCase(half, range(tokens)),
        f"{tokens}-causal": StepCase(tokens, range(tokens), True),
        f"{tokens}-early-keys": StepCase(tokens, range(half), True),
        f"{tokens}-late-keys": StepCase(tokens, range(half, tokens), True),
    }


CASES = {
    **_ring_steps(8192),
    **_ring_steps(2048),
    **{f"16384-{h}-on-1": StepCase(16384, range(16384), True, h, 1, False) for h in (1, 2, 4)},
}


@functools.lru_cache(maxsize=1)
def _inputs(case: StepCase, device: torch.device) -> list[torch.Tensor]:
    """Random q, upstream gradient, k and v."""
    sides = 2 * [(case.queries, case.heads)] + 2 * [(len(case.keys), case.kv_heads)]
    return [torch.randn(1, *side, HEAD_SIZE, dtype=torch.bfloat16, device=device) for side in sides]


@benchmark(__doc__, CASES, devices=["cuda"])
@click.option("--spare", "spares", type=click.IntRange(1), multiple=True, default=(4, 8, 12, 28))
@seconds_option(0.1)
def main(run: Run, spares: tuple[int, ...], seconds: float) -> None:
    total = torch.cuda.get_device_properties(run.device).multi_processor_count
    run.say(f"A step's time, and what leaving some of {total} multiprocessors spare adds to it.")

    def measure(name: str) -> None:
        calls = {
            (direction, spare): call
            for spare in (0, *spares)
            for direction, call in CASES[name].passes(spare, run.device).items()
        }
        times = run.time(calls, seconds)
        for direction in PASSES:
            base = times[direction, 0]
            costs = {f"{x}_spare_%": 100 * (times[direction, x] / base - 1) for x in spares}
            run.row(direction, ms=base * 1e3, **costs)

    run.each(measure)


if __name__ == "__main__":
    main()
