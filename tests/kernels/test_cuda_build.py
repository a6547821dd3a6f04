"""The CUDA backend without a GPU: that it compiles well, and that its cache is robust."""

import ctypes
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpu_backends import TUNED
from oldest_nvrtc import oldest_nvrtc
from oracle import draw
from ring_attention import attention

pytest.importorskip("cuda.bindings", reason="needs PyTorch's CUDA build, which brings NVRTC")

from ring_kernels.contract import Features
from ring_kernels.cuda import compiler, query_side, structs
from ring_kernels.cuda.family import DqWrites
from ring_kernels.cuda.launches import clip_variant
from ring_kernels.cuda.sm80.variants import ARCHITECTURES, Sm80Family, StridedSource
from ring_kernels.cuda.sm90.variants import ARCHITECTURE, HOPPER
from ring_kernels.cuda.stream_k import Split

VARIANTS = [
    *(Features(torch.bfloat16, d, dv) for d, dv in TUNED),
    *(Features(torch.float16, d, dv, softcap=True, key_mask=True) for d, dv in TUNED),
    Features(torch.bfloat16, 128, 128, softcap=True),
    Features(torch.bfloat16, 128, 128, key_mask=True),
    Features(torch.float16, 96, 96),
    Features(torch.bfloat16, 80, 80),
    Features(torch.bfloat16, 96, 96, softcap=True, key_mask=True),
    Features(torch.bfloat16, 80, 80, softcap=True, key_mask=True),
]
SMALL = Features(torch.bfloat16, 64, 64)
ROWS = HOPPER.row_kernel(SMALL, "round_dq")


def faults(log):
    """ptxas reports these only as information."""
    assert "registers" in log, "ptxas made no report"
    return re.findall(r".*(?:\b[1-9]\d* bytes (?:spill|stack)|Performance Loss|is injected).*", log)


@pytest.mark.parametrize("features", VARIANTS, ids=lambda f: "-".join(map(str, f[:5])))
def test_no_spills_and_no_serialised_products(features):
    alone, paired = HOPPER.forwards(features)
    for main in (alone if features.key_mask else paired, *HOPPER.backwards(features)):
        assert not faults(compiler.build(main.variant).log), main.variant.file


def other_forms():
    """Of each further form, the variants that have the fewest registers to spare."""
    bare, masked = (
        Features(torch.bfloat16, 128, 128),
        Features(torch.bfloat16, 128, 128, key_mask=True),
    )
    full = [Features(torch.float16, d, dv, softcap=True, key_mask=True) for d, dv in TUNED]
    yield "alone", HOPPER.forwards(bare)[0].variant
    yield "paired-masked", HOPPER.forwards(masked)[1].variant
    yield "first-stores", HOPPER.backwards(bare, DqWrites.FIRST_STORES)[0].variant
    for features in (SMALL, bare, *full[:3]):
        for main in HOPPER.forwards(features):
            if main.split_kv:
                yield f"split-{features.d}-{features.softcap}-{main.cluster}", main.split_kv
    for features in (masked, *full):
        name = f"{features.d}-{features.softcap}"
        yield f"ordered-{name}", HOPPER.backwards(features, DqWrites.IN_ORDER)[0].variant
        yield f"first-stores-{name}", HOPPER.backwards(features, DqWrites.FIRST_STORES)[0].variant
    for features in full[:2]:
        [narrow] = HOPPER.forwards(features, keys_per_query=1)
        yield f"narrow-{features.d}", narrow.variant
        yield f"narrow-split-{features.d}", narrow.split_kv
        yield f"chunked-{features.d}", HOPPER.forwards(features, chunked=True)[0].variant
    yield (
        "narrow-unstaged",
        HOPPER.forwards(Features(torch.bfloat16, 124, 124), keys_per_query=1)[0].variant,
    )


@pytest.mark.parametrize("variant", [pytest.param(x, id=name) for name, x in other_forms()])
def test_nor_in_their_other_forms(variant):
    assert not faults(compiler.build(variant).log)


def test_a_tile_too_large_for_the_registers_is_noticed():
    variant = HOPPER.forwards(Features(torch.bfloat16, 256, 256))[0].variant
    larger = {"-DKEY_TILE=64": "-DKEY_TILE=128", "-DSTAGES=2": "-DSTAGES=1"}
    options = tuple(larger.get(option, option) for option in variant.macros)
    assert faults(compiler.build(variant._replace(macros=options)).log)


SM80 = [Sm80Family(architecture) for architecture in ARCHITECTURES]
# Every tiling on the two targets whose binaries differ most, and the commonest one on the others.
SM80_VARIANTS = [
    *(
        (family, Features(torch.bfloat16, d, d))
        for family in (SM80[0], SM80[3])
        for d in (64, 128, 256)
    ),
    *(
        (SM80[i], Features(torch.float16, d, d, True, True))
        for i, d in ((0, 256), (1, 64), (3, 128))
    ),
    (SM80[2], Features(torch.bfloat16, 128, 128)),
]


@pytest.mark.parametrize(
    ("family", "features"),
    SM80_VARIANTS,
    ids=[f"{x.architecture.target}-{f.d}-{f.softcap}" for x, f in SM80_VARIANTS],
)
def test_the_kernels_for_other_gpus_fit_their_registers_and_shared_memory(family, features):
    for main in (*family.forwards(features), *family.backwards(features)):
        assert not faults(compiler.build(main.variant).log), main.variant.file


def test_a_tile_too_large_for_the_shared_memory_is_noticed():
    variant = SM80[0].backwards(SMALL)[0].variant._replace(architecture=ARCHITECTURES[1])
    with pytest.raises(RuntimeError, match="static assertion failed"):
        compiler.build(variant)


def test_the_small_kernels_need_nothing_of_hopper():
    by_rows = [SM80[0].row_kernel(SMALL, name) for name in ("round_dq", "copy_rows", "sum_rows")]
    for variant in (clip_variant(ARCHITECTURES[0]), *by_rows):
        assert not faults(compiler.build(variant).log)


def every_source():
    """Each file, bare and with every option, and each form of Hopper's kernels."""
    bare = Features(torch.bfloat16, 128, 128)
    full = Features(torch.float16, 256, 256, softcap=True, key_mask=True)
    for family in (HOPPER, SM80[1]):
        target = family.architecture.target
        for features in (bare, full):
            for main in (family.forwards(features)[-1], family.backwards(features)[-1]):
                yield f"{main.variant.file}-{features.d}", main.variant
        yield f"{target}-clip_band", clip_variant(family.architecture)
        for name in ("round_dq", "sum_rows"):
            yield f"{target}-{name}", family.row_kernel(bare, name)
    forms = dict(other_forms())
    for name in ("first-stores", "split-128-False-1", "ordered-128-False", "narrow-128"):
        yield name, forms[name]


@pytest.mark.parametrize("variant", [pytest.param(x, id=name) for name, x in every_source()])
def test_the_oldest_nvrtc_that_pytorch_ships_compiles_them_as_well(monkeypatch, variant):
    monkeypatch.setattr(compiler, "nvrtc", oldest_nvrtc())
    assert compiler.version() == (12, 6)
    assert not faults(compiler.build(variant).log)


def layout_checks(struct):
    """C++ that compiles only if the struct of that name has the same fields in the same places."""
    name = struct.__name__
    scalars = {ctypes.c_int32: "is_int", ctypes.c_int64: "is_int", ctypes.c_float: "is_float"}
    yield f'static_assert(sizeof({name}) == {ctypes.sizeof(struct)}, "{name}");'
    fields = {field: kind for field, kind in struct._fields_ if field != "_padding"}
    yield f"void has_no_more_fields({name}& x) {{ auto& [{', '.join(fields)}] = x; }}"
    for field, kind in fields.items():
        place, member = getattr(struct, field), f"(({name}*)0)->{field}"
        holds = f"__INTADDR__(&{member}) == {place.offset} && sizeof({member}) == {place.size}"
        if kind in scalars:
            holds += f" && {scalars[kind]}<decltype({member})>"
        yield f'static_assert({holds}, "{name}.{field}");'
        if issubclass(kind, structs.Struct):
            yield from layout_checks(kind)


def build_with_checks(variant, struct):
    traits = (
        "template <class T> constexpr bool is_float = T(0.5f) != T(0);"
        "template <class T> constexpr bool is_int = !is_float<T>;"
    )
    if struct is StridedSource:
        traits += "using StridedSource = Source;"
    return compiler.build(variant, "\n".join([traits, *dict.fromkeys(layout_checks(struct))]))


@pytest.mark.parametrize(
    ("variant", "struct"),
    [
        (HOPPER.forwards(SMALL)[0].variant, structs.ForwardArguments),
        (HOPPER.backwards(SMALL)[0].variant, structs.BackwardArguments),
        (ROWS, structs.StatisticsArguments),
        (ROWS, structs.RoundingArguments),
        (HOPPER.row_kernel(SMALL, "sum_rows"), structs.SumRowsArguments),
        (clip_variant(ARCHITECTURE), structs.ClipArguments),
        (SM80[0].row_kernel(SMALL, "round_dq"), StridedSource),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_python_and_cpp_agree_on_every_argument(variant, struct):
    assert build_with_checks(variant, struct).binary


def test_python_and_cpp_agree_on_a_split():
    fields = structs.fields(**dict.fromkeys(Split._fields, ctypes.c_int32))
    struct = type("Split", (structs.Struct,), {"_fields_": fields})
    assert build_with_checks(HOPPER.backwards(SMALL)[0].variant, struct).binary


@pytest.mark.parametrize("features", [SMALL, SMALL._replace(d=77, softcap=True)], ids=str)
def test_python_and_cpp_agree_on_the_workspace(features):
    sizes = query_side.tile_bytes(features, slots=1)
    expected = {
        "kDqRuns * kWarpgroup * sizeof(float4)": sizes.dq,
        "sizeof(RowSums)": sizes.row_sums,
        "sizeof(StoredCentres)": query_side.CENTRE_BYTES,
        "kOrderedSlots": query_side.ORDERED_SLOTS,
    }
    checks = "".join(f"static_assert({name} == {size});" for name, size in expected.items())
    assert compiler.build(HOPPER.row_kernel(features, "round_dq"), checks).binary


def test_python_and_cpp_agree_on_the_ways_to_write():
    ways = (*structs.Write, *DqWrites)
    names = [(way, way.name.title().replace("_", "")) for way in ways]
    checks = "".join(f"static_assert(k{name} == {way.value});" for way, name in names)
    assert compiler.build(HOPPER.backwards(SMALL)[0].variant, checks).binary


@pytest.mark.parametrize(
    "wrong",
    [
        {"padded_n": ctypes.c_int32, "n": ctypes.c_int32},
        {"n": ctypes.c_float, "padded_n": ctypes.c_int32},
    ],
    ids=["swapped", "mistyped"],
)
def test_a_wrong_field_is_noticed(wrong):
    fields = structs.fields(
        **dict.fromkeys(("data", "stamps", "row_sums"), ctypes.c_void_p),
        slots=ctypes.c_int32,
        **wrong,
        heads=ctypes.c_int32,
    )
    with pytest.raises(RuntimeError, match=r'failed with "DqSums\.n"'):
        build_with_checks(ROWS, type("DqSums", (structs.Struct,), {"_fields_": fields}))


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and a record of each compilation."""
    monkeypatch.setenv("RING_ATTENTION_CACHE", str(tmp_path / "cache"))
    record, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *args: record.append(args) or build(*args))
    return record


def test_the_cache_is_keyed_by_options_source_and_compiler(builds, monkeypatch, tmp_path):
    first = compiler.cached_binary(ROWS)
    assert first.startswith(b"\x7fELF")
    assert compiler.cached_binary(ROWS) == first
    assert len(builds) == 1

    compiler.cached_binary(ROWS._replace(macros=(*ROWS.macros, "-DANOTHER=1")))
    monkeypatch.setattr(compiler, "version", lambda: (99, 0))
    compiler.cached_binary(ROWS)
    monkeypatch.setattr(compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "copy"))
    for name in ("ptx.cuh", "sm90/tiles.cuh", ROWS.file):
        with (compiler.SOURCES / name).open("a") as source:
            source.write("\n")
        compiler.cached_binary(ROWS)
    assert len(builds) == 6


@pytest.mark.parametrize("kept", [0, 10, 1000])
def test_a_truncated_binary_is_rebuilt(builds, kept):
    whole = compiler.cached_binary(ROWS)
    [path] = compiler.cache_folder().iterdir()
    path.write_bytes(path.read_bytes()[:kept])
    assert compiler.cached_binary(ROWS) == compiler.cached_binary(ROWS) == whole
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(builds):
    compiler.cache_folder().write_text("A file in the way stops even root.")
    assert compiler.cached_binary(ROWS).startswith(b"\x7fELF")


def test_racing_ranks_leave_one_whole_file(builds):
    with ThreadPoolExecutor(4) as pool:
        binaries = set(pool.map(lambda _: compiler.cached_binary(ROWS), range(4)))
    builds.clear()
    assert binaries == {compiler.cached_binary(ROWS)}
    assert not builds
    assert len(list(compiler.cache_folder().iterdir())) == 1


def test_naming_the_backend_where_it_cannot_run_says_why():
    with pytest.raises(RuntimeError, match=r"backend='cuda' .* needs an NVIDIA GPU"):
        attention(*draw(dtype=torch.bfloat16), backend="cuda")
