"""What `attention()` costs on one device beside its kernels: host time, and memory on a GPU."""

from pathlib import Path

import click
import torch

from ring_kernels.choice import unsupported_reason
from ring_kernels.contract import Features
from support import host_time
from support.kernel_cases import CASES, OURS, contender
from support.runner import Run, benchmark, count, switch

MEMORY_CASES = ("32k-causal", "32k-window", "8k-half-padding")


@benchmark(__doc__, ["host", *MEMORY_CASES])
@click.option(
    "--against",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Another checkout of the project, whose host time is measured in turns with this one's.",
)
@switch("--stub", help="Time only the library's Python, on the CPU, with kernels that do nothing.")
@count("--rounds", default=25, help="The number of rounds, of which the best counts.")
def main(run: Run, against: Path | None, stub: bool, rounds: int) -> None:
    if not stub and not run.on_gpu:
        raise click.ClickException("This benchmark needs a CUDA device, or --stub.")
    checkouts = [Path(__file__).resolve().parents[1], *([against] if against else [])]

    def measure(name: str) -> None:
        for backend in [host_time.STUB] if stub else _usable_backends():
            if name == "host":
                for call, times in host_time.compare(checkouts, backend, rounds).items():
                    columns = zip(("this_us", "other_us"), times, strict=False)
                    run.row(f"{backend}, {call}", **{key: x * 1e6 for key, x in columns})
            elif not stub:
                run.row(backend, extra_MiB=_extra_bytes(backend, name) / 2**20)

    run.each(measure)


def _usable_backends() -> list[str]:
    device, features = torch.device("cuda", 0), Features(torch.bfloat16, 128, 128)
    return [name for name in OURS if not unsupported_reason(name, device, features)]


def _extra_bytes(backend: str, name: str) -> int:
    """The peak memory of a forward and a backward pass, beyond inputs, output and gradients."""
    case = CASES[name]
    attend, (*qkv, dout) = contender(backend, case, "cuda"), case.inputs("cuda")
    q, k, v = (x.requires_grad_() for x in qkv)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = attend(q, k, v)
    results = out, *torch.autograd.grad(out, (q, k, v), dout)
    return torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in results)


if __name__ == "__main__":
    main()
