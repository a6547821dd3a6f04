"""The CUDA backend without a GPU: that it compiles well, and that its cache is robust."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from oracle import draw
from ring_attention import attention

pytest.importorskip("cuda.bindings", reason="needs PyTorch's CUDA build, which brings NVRTC")

from ring_kernels.cuda import compiler
from ring_kernels.cuda.variants import (
    Features,
    Sharing,
    backward_program,
    choose_tilings,
    forward_program,
    macros,
)

TUNED = [(64, 64), (128, 128), (192, 128), (256, 256)]
VARIANTS = [
    *(Features(True, d, dv) for d, dv in TUNED),
    *(Features(False, d, dv, softcap=True, key_mask=True) for d, dv in TUNED),
    Features(True, 128, 128, softcap=True),
    Features(True, 128, 128, key_mask=True),
    Features(False, 96, 96),
]
SMALL = Features(True, 64, 64)
ROWS = ("backward_rows.cu", macros(SMALL, choose_tilings(SMALL).padding))


def faults(log):
    """ptxas reports these only as information."""
    assert "registers" in log, "ptxas made no report"
    return re.findall(r".*(?:\b[1-9]\d* bytes (?:spill|stack)|Performance Loss|is injected).*", log)


@pytest.mark.parametrize("features", VARIANTS, ids=lambda f: "-".join(str(int(x)) for x in f))
def test_no_spills_and_no_serialised_products(features):
    group = 1 if features.key_mask else 4
    for program in (forward_program(features, group), backward_program(features)):
        assert not faults(compiler.build(program.file, program.macros).log), program.file


def test_a_tile_too_large_for_the_registers_is_noticed():
    features = Features(True, 256, 256)
    padding, tiling, _ = choose_tilings(features)
    options = macros(features, padding, tiling._replace(step=128, stages=1), Sharing(1, False))
    assert faults(compiler.build("forward.cu", options).log)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and a record of each compilation."""
    monkeypatch.setenv("RING_ATTENTION_CACHE", str(tmp_path / "cache"))
    record, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *args: record.append(args) or build(*args))
    return record


def test_the_cache_is_keyed_by_options_source_and_compiler(builds, monkeypatch, tmp_path):
    first = compiler.cached_binary(*ROWS)
    assert first.startswith(b"\x7fELF")
    assert compiler.cached_binary(*ROWS) == first
    assert len(builds) == 1

    compiler.cached_binary(ROWS[0], (*ROWS[1], "-DANOTHER=1"))
    monkeypatch.setattr(compiler, "version", lambda: (99, 0))
    compiler.cached_binary(*ROWS)
    for source in compiler.SOURCES.glob("*.cu*"):
        (tmp_path / source.name).write_text(source.read_text() + "\n" * (source.name == "ptx.cuh"))
    monkeypatch.setattr(compiler, "SOURCES", tmp_path)
    compiler.cached_binary(*ROWS)
    assert len(builds) == 4


@pytest.mark.parametrize("kept", [0, 10, 1000])
def test_a_truncated_binary_is_rebuilt(builds, kept):
    whole = compiler.cached_binary(*ROWS)
    [path] = compiler.cache_folder().iterdir()
    path.write_bytes(path.read_bytes()[:kept])
    assert compiler.cached_binary(*ROWS) == compiler.cached_binary(*ROWS) == whole
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(builds):
    compiler.cache_folder().write_text("A file in the way stops even root.")
    assert compiler.cached_binary(*ROWS).startswith(b"\x7fELF")


def test_racing_ranks_leave_one_whole_file(builds):
    with ThreadPoolExecutor(4) as pool:
        binaries = set(pool.map(lambda _: compiler.cached_binary(*ROWS), range(4)))
    builds.clear()
    assert binaries == {compiler.cached_binary(*ROWS)}
    assert not builds
    assert len(list(compiler.cache_folder().iterdir())) == 1


def test_naming_the_backend_where_it_cannot_run_says_why():
    with pytest.raises(RuntimeError, match=r"backend='cuda' .* needs an NVIDIA GPU"):
        attention(*draw(dtype=torch.bfloat16), backend="cuda")
