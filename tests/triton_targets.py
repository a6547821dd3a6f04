"""Compile the Triton kernels for a GPU that is not here, through the backend's own launch code.

The tests build a few rows of the tile tables. Run this file to build all rows for all GPUs.
"""

import itertools
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import ring_kernels.triton as backend
from ring_kernels.band import Band
from ring_kernels.contract import Block, Carry, Partial, Saved, Settings
from ring_kernels.triton import targets

# Each target, and the bytes of shared memory that one program may use there.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_86": (GPUTarget("cuda", 86, 32), 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), 64 * 1024),
}


class Launched(NamedTuple):
    metadata: Any  # The binary's.
    programs: int
    arguments: tuple


@contextmanager
def compiling_for(name):
    """Compile for that target, and yield a list that collects the launches in place of a GPU."""
    target, launches = TARGETS[name][0], []

    def skip_loading(binary):
        def launch(programs, y, z, stream, function, packed, lazy, enter, leave, *arguments):
            launches.append(Launched(binary.metadata, programs, arguments))

        binary._run = launch

    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: name,
        get_current_stream=lambda device: 0,
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.compiler.CompiledKernel, "_init_handles", skip_loading),
        mock.patch.object(
            targets, "target_of", return_value=targets.TritonTarget(target.arch, 100)
        ),
    ):
        yield launches


def run_step(dtype, d, n=256, *, masked=False, softcap=None, group=4):
    """One forward and one backward step on uninitialised tensors."""
    q, k = torch.empty(1, n, 2 * group, d, dtype=dtype), torch.empty(1, n, 2, d, dtype=dtype)
    lse = torch.empty(1, 2 * group, n)
    key_mask = torch.ones(1, n, dtype=torch.bool) if masked else None
    block = Block(k, k, key_mask, Band(torch.zeros(1, 2, n, dtype=torch.int32), n))
    settings = Settings(0.1, softcap)
    backend.forward(q, block, settings, Carry(), Partial(torch.empty_like(q), lse))
    backend.Backward(Saved(q, q, lse, q, None), settings).step(block, dtype, last=True)


def shared_memory_over(name, dtype, d):
    """The kernels that need more shared memory than the target has, with every option on."""
    with compiling_for(name) as launches:
        run_step(dtype, d, masked=True, softcap=5.0)
    needs = {launch.metadata.name: launch.metadata.shared for launch in launches}
    assert len(needs) == 5
    return {kernel: size for kernel, size in needs.items() if size > TARGETS[name][1]}


if __name__ == "__main__":
    failed = False
    for row in itertools.product(TARGETS, (torch.bfloat16, torch.float32), (64, 128, 256)):
        over = shared_memory_over(*row)
        print(*row, over or "fits", flush=True)
        failed = failed or bool(over)
    sys.exit(failed)
