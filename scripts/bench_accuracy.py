"""Measure dQ's error in bf16 where the keys share an offset, beside PyTorch's flash kernel.

Each case is causal, and compared with float64 attention on the same rounded inputs.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ring_attention import attention
from ring_kernels.choice import STAND_INS
from support.kernel_cases import OURS, Attend, sdpa
from support.offset_inputs import Activations, of_a_model, shifted, uniform
from support.runner import Run, benchmark, several

_CAUSAL = {"is_causal": True, "enable_gqa": True}


class Case(NamedTuple):
    inputs: Callable[[], Activations]
    most_error: float


CASES = {
    "centred": Case(lambda: shifted((0, 4096), 128, 0), 0.003),
    "keys": Case(lambda: shifted((0, 4096), 128, 8), 0.005),
    "keys-and-values": Case(lambda: shifted((0, 4096), 128, 8, 8), 0.04),
    "uniform": Case(lambda: uniform(4096, 128), 0.02),
    "pythia": Case(of_a_model, 0.02),
}


@benchmark(__doc__, CASES, devices=["cuda"])
@several("--backend", "backends", of=(*OURS, *STAND_INS), default=OURS, help="It may repeat.")
@click.option(
    "--activations",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep Pythia's activations in this file. If it exists, the model is not needed.",
)
def main(run: Run, backends: tuple[str, ...], activations: Path | None) -> None:
    def measure(name: str) -> None:
        case = CASES[name]
        found = _kept(case, activations) if name == "pythia" and activations else case.inputs()
        inputs = [x.to(run.device, torch.bfloat16) for x in found]
        exact = _dq(sdpa(SDPBackend.MATH, **_CAUSAL), [x.double() for x in inputs])
        contenders: dict[str, Attend] = {
            **{x: functools.partial(attention, causal=True, backend=x) for x in backends},
            "flash2": sdpa(SDPBackend.FLASH_ATTENTION, **_CAUSAL),
        }
        errors = {
            label: float((_dq(attend, inputs) - exact).norm() / exact.norm())
            for label, attend in contenders.items()
        }
        run.row(**errors)
        worst = float(torch.tensor([errors[x] for x in backends]).max())  # NaN is the largest.
        run.require("our largest error", worst, at_most=case.most_error)

    run.each(measure)


def _kept(case: Case, file: Path) -> Activations:
    if not file.exists():
        torch.save([x.bfloat16() for x in case.inputs()], file)
    return Activations(*torch.load(file))


def _dq(attend: Attend, inputs: list[Tensor]) -> Tensor:
    q, k, v, dout = inputs
    q = q.detach().requires_grad_()
    return torch.autograd.grad(attend(q, k, v), q, dout)[0]


if __name__ == "__main__":
    main()
