"""Compiles the Triton kernels for a GPU that is not here, and reads the compiler's reports.

The kernels are reached through the backend's own launch code, on CPU tensors.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import ring_kernels.triton as backend
from ring_kernels.band import Band
from ring_kernels.contract import (
    Block,
    Carry,
    Gradients,
    Partial,
    Positions,
    Saved,
    Settings,
    Totals,
)
from ring_kernels.tables import DeviceTable
from ring_kernels.triton import targets

MAIN_KERNELS = ("fold_keys", "query_gradients", "key_gradients")
# With "ring", results are summed in fp32, as amid a ring, which can need more shared memory.
OPTIONS = ("key_mask", "softcap", "dropout", "alibi_slopes", "ring")
TENSOR_MEMORY_COLUMNS = 512


class AbsentGpu(NamedTuple):
    target: GPUTarget
    shared_memory: int  # The bytes that one program may use.


GPUS = {
    "sm_80": AbsentGpu(GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_86": AbsentGpu(GPUTarget("cuda", 86, 32), 99 * 1024),
    "sm_89": AbsentGpu(GPUTarget("cuda", 89, 32), 99 * 1024),
    "sm_90": AbsentGpu(GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": AbsentGpu(GPUTarget("cuda", 100, 32), 227 * 1024),
    "sm_120": AbsentGpu(GPUTarget("cuda", 120, 32), 99 * 1024),
    "gfx942": AbsentGpu(GPUTarget("hip", "gfx942", 64), 64 * 1024),
    "gfx1100": AbsentGpu(GPUTarget("hip", "gfx1100", 32), 64 * 1024),
}


class TritonLaunch(NamedTuple):
    binary: Any
    programs: int
    arguments: tuple[Any, ...]


@contextmanager
def compiling_for(gpu: str) -> Iterator[list[TritonLaunch]]:
    """Compile for that GPU, and yield a list that collects the launches in its place."""
    target = GPUS[gpu].target
    launches: list[TritonLaunch] = []

    def skip_loading(binary: Any) -> None:
        # Between the grid's first side and the kernel's arguments lie eight of Triton's own.
        binary._run = lambda programs, *rest: launches.append(
            TritonLaunch(binary, programs, rest[8:])
        )

    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: gpu,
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


def run_step(dtype: torch.dtype, d: int, options: tuple[str, ...] = (), n: int = 256) -> None:
    """One forward and one backward step on uninitialised tensors, with the named options."""
    q, k = torch.empty(1, n, 8, d, dtype=dtype), torch.empty(1, n, 2, d, dtype=dtype)
    lse, tokens = torch.empty(1, 8, n), torch.arange(n)
    block = Block(
        k,
        k,
        torch.ones(1, n, dtype=torch.bool) if "key_mask" in options else None,
        Band(torch.zeros(1, 2, n, dtype=torch.int32), n),
        positions=Positions(DeviceTable(tokens), DeviceTable(tokens), DeviceTable(tokens[None])),
        seed=torch.tensor(0),
        alibi_slopes=torch.ones(1, 8) if "alibi_slopes" in options else None,
    )
    softcap, dropout = 5.0 if "softcap" in options else None, 0.1 * ("dropout" in options)
    settings = Settings(0.1, softcap, dropout=dropout)
    in_ring = "ring" in options
    sums = torch.float32 if in_ring else dtype
    backend.forward(q, block, settings, Carry(), Partial(q.to(sums), lse))
    backward = backend.Backward(Saved(q, q, lse, q, None, Totals()), settings)
    backward.step(block, sums, not in_ring, Gradients(k.to(sums), k.to(sums), add=in_ring))


class BuildReport(NamedTuple):
    kernel: str
    registers: int
    shared_memory: int
    tensor_memory: int  # In columns.
    loop_spills: int  # The loads and stores of spilled registers in loops over tiles.
    uses_tcgen05: bool  # Whether all matrix products do.
    uses_tma: bool


class TileRow(NamedTuple):
    """One row of a GPU's table of tiles, built in one way."""

    gpu: str
    dtype: torch.dtype
    head_size: int
    options: tuple[str, ...] = ()

    def reports(self) -> list[BuildReport]:
        """Those of `MAIN_KERNELS`, in that order. Where dK and dV are apart, each has its own."""
        with compiling_for(self.gpu) as launches:
            run_step(self.dtype, self.head_size, self.options)
        binaries = [launch.binary for launch in launches]
        return [read_report(x) for name in MAIN_KERNELS for x in binaries if x.name == name]

    def may_spill(self) -> bool:
        if self.gpu == "sm_90":  # Its tiles are chosen by timing.
            return True
        # In each of these rows, one kernel or more spilled with every tile that was tried.
        if self.gpu == "gfx1100":
            return self.head_size > 64 or self.dtype == torch.float32
        if self.gpu == "sm_100" and self.head_size > 256:
            return True
        return self.gpu != "gfx942" and self.dtype == torch.float32 and self.head_size > 128

    def faults(self, report: BuildReport) -> list[str]:
        """The rules for tiles that a kernel breaks."""
        needs_tcgen05 = self.gpu == "sm_100" and self.dtype.itemsize == 2
        broken = {
            "needs too much shared memory": report.shared_memory > GPUS[self.gpu].shared_memory,
            "needs too much tensor memory": report.tensor_memory > TENSOR_MEMORY_COLUMNS,
            "spills in a loop": report.loop_spills > 0 and not self.may_spill(),
            "falls back from tcgen05": needs_tcgen05 and not report.uses_tcgen05,
            "must use TMA on Hopper alone": report.uses_tma != (self.gpu == "sm_90"),
        }
        return [f"{report.kernel} {fault}" for fault, found in broken.items() if found]


def read_report(binary: Any) -> BuildReport:
    if "amdgcn" in binary.asm:
        code = binary.asm["amdgcn"]
        registers, spills = _number(r"\.vgpr_count:\s+(\d+)", code), _amd_loop_spills(code)
    else:
        code = _disassemble(binary.asm["cubin"])
        registers, spills = _number(r"REG:(\d+)", code), _nvidia_loop_spills(code)
    ptx = binary.asm.get("ptx", "")
    return BuildReport(
        kernel=binary.name,
        registers=registers,
        shared_memory=binary.metadata.shared,
        tensor_memory=getattr(binary.metadata, "tmem_size", None) or 0,
        loop_spills=spills,
        uses_tcgen05="tcgen05.mma" in ptx and "mma.sync" not in ptx,
        uses_tma="cp.async.bulk.tensor" in ptx,
    )


def _number(pattern: str, code: str) -> int:
    return int(re.findall(pattern, code)[0])


def _disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _nvidia_loop_spills(sass: str) -> int:
    """A loop is the code that a backward branch spans, if that multiplies matrices."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/(.*?);", sass)}
    in_loops: set[int] = set()
    for end, instruction in code.items():
        if branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)", instruction):
            body = range(int(branch[1], 16), end, 16)  # An instruction has 16 bytes.
            text = "".join(code[at] for at in body)
            # A wait that lies behind the kernel's end branches back too, but is no such loop.
            if "MMA" in text and "EXIT" not in text:
                in_loops.update(body)
    assert in_loops, "found no loop over tiles"
    return sum(bool(re.search(r"\b(LDL|STL)\b", code[at])) for at in in_loops)


def _amd_loop_spills(assembly: str) -> int:
    """LLVM says in a comment beside each block's label whether it lies in a loop."""
    blocks = re.split(r"^(?:\.LBB\w+|; %bb\.\d+):", assembly, flags=re.MULTILINE)
    in_loops = [block for block in blocks if "Loop" in block.partition("\n")[0]]
    assert in_loops, "found no loop over tiles"
    return sum(len(re.findall(r"\bscratch_(?:load|store)", block)) for block in in_loops)
