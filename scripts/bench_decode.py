"""Time `decode()` on a long cache, as a share of the GPU's measured copy bandwidth."""

from functools import partial

import click
import torch
from einops import rearrange
from torch import Tensor

from ring_attention import decode
from ring_kernels.choice import BACKENDS, unsupported_reason
from ring_kernels.contract import Features
from support import timing

TOLERANCE = 4e-3  # The relative error of bf16 attention is about 2.4e-3.


def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention of one query in float64, one K/V head at a time."""
    groups = rearrange(q.double(), "1 1 (h g) d -> h g d", h=k.shape[2]) * q.shape[-1] ** -0.5
    outs = [
        (group @ k[0, :, head].double().T).softmax(-1) @ v[0, :, head].double()
        for head, group in enumerate(groups)
    ]
    return torch.cat(outs)[None, None]


@click.command(context_settings={"show_default": True})
@click.option("--keys", type=click.IntRange(1), default=512 * 1024, help="Tokens in the cache.")
@click.option("--heads", type=click.IntRange(1), default=32, help="Query heads.")
@click.option("--kv-heads", type=click.IntRange(1), default=8, help="K/V heads.")
@click.option("--head-size", type=click.IntRange(1), default=128, help="Of q, k and v.")
def main(keys: int, heads: int, kv_heads: int, head_size: int) -> None:
    """Check and time one bf16 query on each GPU backend: plain, with a key mask, with positions."""
    if not torch.cuda.is_available():
        raise click.ClickException("PyTorch finds no CUDA device, and this benchmark needs one.")
    torch.manual_seed(0)
    q = torch.randn(1, 1, heads, head_size, device="cuda", dtype=torch.bfloat16)
    cache = torch.randn(2, 1, keys, kv_heads, head_size, device=q.device, dtype=q.dtype)
    k, v = cache
    positions = torch.arange(keys, device=q.device)
    filled = torch.ones(1, keys, dtype=torch.bool, device=q.device)

    calls, features = {}, Features(q.dtype, head_size, head_size)
    for backend in BACKENDS:
        if backend != "reference" and not unsupported_reason(backend, q.device, features):
            calls[backend] = partial(decode, q, k, v, backend=backend)
            calls[f"{backend}, zero-padded"] = partial(
                calls[backend], key_mask=filled, zero_padded=True
            )
            calls[f"{backend}, with positions"] = partial(
                calls[backend], query_positions=positions[-1:], key_positions=positions
            )
    true = exact(q, k, v)
    errors = {name: ((call() - true).norm() / true.norm()).item() for name, call in calls.items()}
    if not all(error <= TOLERANCE for error in errors.values()):
        raise click.ClickException(f"A relative error is over {TOLERANCE}: {errors}.")

    seconds = timing.measure({**calls, "copy": partial(torch.empty_like(cache).copy_, cache)})
    bandwidth = 2 * cache.nbytes / seconds["copy"]  # A copy reads and writes each byte.
    click.echo(f"{torch.cuda.get_device_name()}: a copy moves {bandwidth / 1e9:,.0f} GB/s")
    click.echo(f"{'backend':24}{'ms':>8}{'GB/s':>8}{'of copy':>9}{'error':>10}")
    for name, error in errors.items():
        rate = cache.nbytes / seconds[name]
        figures = (
            f"{seconds[name] * 1e3:8.3f}{rate / 1e9:8,.0f}{rate / bandwidth:9.0%}{error:10.1e}"
        )
        click.echo(f"{name:24}{figures}")


if __name__ == "__main__":
    main()
