"""`ring-attention plan --model`: what it prints."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click
import torch
import transformers

from ring_attention.cli import finetune_model, finetune_rope
from ring_attention.cli.fit.advice import Adviser, Candidate
from ring_attention.cli.fit.job import GIB, Job
from ring_attention.hf.features.hybrids import mixers_in
from ring_attention.hf.features.sparse import Sparse
from ring_attention.hf.verify.tiny_models import skeleton
from ring_attention.masks.boundaries import Rows
from ring_attention.planning.machine import Machine

_HEADING = (
    f"{'options':<44}{'tensors':>9}{'NCCL':>7}{'needed':>9}{'pinned':>9}{'step, s':>10}"
    f"{'tokens/s':>11}  fits"
)
_HYBRID = (
    "The scans are counted as transformers runs them in plain PyTorch. With their own kernels, "
    "such as flash-linear-attention, they take less. Without, they take far longer than modelled."
)


def report(name: str, job: Job, machine: Machine, documents: Rows | None, gpu_bytes: float) -> None:
    """Print each candidate as it is estimated, and then the command for the one to use."""
    with _explaining(f"Cannot read the configuration of {name!r}"):
        config = finetune_model.read_config(name)
    if getattr(config, "quantization_config", None):
        raise click.ClickException(
            f"{name!r} is quantized, and finetune refuses that. Pass the model as it was before."
        )
    if reason := finetune_model.untunable_reason(config):
        raise click.ClickException(reason)
    node_ranks, chosen = len(machine.neighbours(0)), None
    with _explaining(f"Cannot estimate a step of this {config.model_type}"):
        whole, rope = skeleton(config), _rope_options(config, job.seq_len)
    if Sparse().applies(whole):
        raise click.ClickException(
            f"Cannot estimate a step of this {config.model_type}: the cost of its sparse attention "
            "is not modelled. Measure a step instead, with finetune --steps 1."
        )
    with _explaining(f"Cannot estimate a step of this {config.model_type}"):
        click.echo(
            f"Modelled, not measured: {whole.num_parameters() / 1e9:,.2f}B parameters, rows of "
            f"{job.seq_len:,} tokens, {job.ranks:,} x {gpu_bytes / GIB:g} GiB\n{_HEADING}"
        )
        for candidate in Adviser(config, machine, documents).search(job, gpu_bytes):
            fits = candidate.needed <= gpu_bytes
            click.echo(_row(candidate, node_ranks, fits))
            chosen = candidate if fits else chosen
    click.echo("Memory is in GiB: pinned is each host's, and the rest each GPU's.")
    if rope:
        click.echo(
            "The rows are past the model's limit, so --rope must say how it is to take them."
        )
    if mixers_in(whole):
        click.echo(_HYBRID)
    if chosen is None:
        raise click.ClickException(
            "Nothing fits. Use more --ranks, a smaller --seq-len, or GPUs with more memory."
        )
    stored = whole.num_parameters() * (config.dtype or torch.float32).itemsize
    host = stored + node_ranks * chosen.estimate.offloaded
    click.echo(
        f"The first host needs {host / GIB:,.1f} GiB beside its processes, of which the model as "
        f"it is stored takes {stored / GIB:,.1f}. Run:\n\n"
        f"{_command(name, rope, chosen.job, machine)}"
    )


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    """A model's own code runs here, and may raise anything. Its warnings are about a real run."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except Exception as error:
        raise click.ClickException(f"{failure}. {type(error).__name__}: {error}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _rope_options(config: Any, seq_len: int) -> list[str]:
    """None within the model's limit. Past it, YaRN if the model takes that."""
    for choice in (None, "yarn"):
        with suppress(ValueError):
            finetune_rope.choose(config, seq_len, choice)
            return [f"--rope {choice}"] if choice else []
    return ["--rope keep"]


def _row(candidate: Candidate, node_ranks: int, fits: bool) -> str:
    job, estimate = candidate
    return (
        f"{' '.join(_options(job)) or 'the defaults':<44}{estimate.allocated / GIB:>9,.1f}"
        f"{estimate.nccl / GIB:>7,.1f}{candidate.needed / GIB:>9,.1f}"
        f"{node_ranks * estimate.offloaded / GIB:>9,.1f}{estimate.seconds:>10,.2f}"
        f"{candidate.tokens_a_second:>11,.0f}  {'yes' if fits else 'no'}"
    )


def _options(job: Job) -> list[str]:
    used = {
        f"--lora-rank {job.lora_rank}": job.lora_rank is not None,
        f"--ring-size {job.ring_size}": job.ring_size < job.ranks,
        "--save-memory": job.save_memory,
        f"--mlp-tiles {job.mlp_tiles}": job.mlp_tiles > 1,
    }
    return [option for option, is_used in used.items() if is_used]


def _command(name: str, rope: list[str], job: Job, machine: Machine) -> str:
    node_ranks = len(machine.neighbours(0))
    launcher = f"torchrun --nproc-per-node {node_ranks} -m ring_attention"
    if job.ranks == 1:
        launcher = "ring-attention"
    elif job.ranks > node_ranks:
        nodes = f"--nnodes {job.ranks // node_ranks} --rdzv-backend c10d --rdzv-endpoint HOST"
        launcher = launcher.replace("torchrun", f"torchrun {nodes}")
    options = [f"--seq-len {job.seq_len}", *rope, *_options(job)]
    if machine.copy_engines:
        options.append("--peer-memory")
    return f"{launcher} finetune {shlex.quote(name)} DATA --out tuned {' '.join(options)}"
