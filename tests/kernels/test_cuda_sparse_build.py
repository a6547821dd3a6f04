"""Hopper's sparse kernels without a GPU: that they compile well, and agree with their hosts."""

import pytest
import torch

from oldest_nvrtc import oldest_nvrtc

pytest.importorskip("cuda.bindings", reason="needs PyTorch's CUDA build, which brings NVRTC")

from ring_kernels.cuda import compiler, indexer, latents, sparse_structs
from test_cuda_build import build_with_checks, faults

VARIANTS = {
    "lists": latents.LIST_ROWS,
    **{f"forward-{d}": latents.forward_variant(d) for d, _ in latents.HEAD_SIZES},
    **{f"backward-{d}": latents.backward_variant(d) for d, _ in latents.HEAD_SIZES},
    **{f"indexer-{x}": indexer.variant(torch.bfloat16, x, True) for x in indexer.PADDED_HEADS},
    "indexer-linear": indexer.variant(torch.float16, 64, False),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_no_spills_and_no_serialised_products(name):
    assert not faults(compiler.build(VARIANTS[name]).log)


@pytest.mark.parametrize("name", ["lists", "forward-576", "backward-576", "indexer-64"])
def test_the_oldest_nvrtc_that_pytorch_ships_compiles_them_as_well(monkeypatch, name):
    monkeypatch.setattr(compiler, "nvrtc", oldest_nvrtc())
    assert compiler.version() == (12, 6)
    assert not faults(compiler.build(VARIANTS[name]).log)


@pytest.mark.parametrize(
    ("name", "struct"),
    [
        ("lists", sparse_structs.ListArguments),
        ("forward-512", sparse_structs.LatentForwardArguments),
        ("backward-512", sparse_structs.LatentBackwardArguments),
        ("indexer-64", sparse_structs.IndexerArguments),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_python_and_cpp_agree_on_every_argument(name, struct):
    assert build_with_checks(VARIANTS[name], struct).binary
