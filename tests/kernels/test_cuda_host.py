"""What the CUDA backend hands to the driver, recorded by a stand-in for it."""

import functools
import gc
import weakref
from unittest import mock

import pytest
import torch

from gpu_backends import TUNED
from ring_attention.runtime import split_kv
from ring_kernels.band import Band, query_ranges
from ring_kernels.cache import LAUNCHES_PER_BAND, LaunchCache
from ring_kernels.contract import (
    CHUNK_ROWS,
    Block,
    Carry,
    Gradients,
    Partial,
    Saved,
    Settings,
    Totals,
)

pytest.importorskip("cuda.bindings", reason="needs PyTorch's CUDA build")

from fake_gpu import MULTIPROCESSORS, Described, fake_cuda, read_ints, real
from ring_kernels.cuda import driver, launches, step
from ring_kernels.cuda.family import DqWrites
from ring_kernels.cuda.sm90.variants import HOPPER, LONG_HOPPER
from ring_kernels.cuda.stream_k import Split
from ring_kernels.cuda.structs import ForwardArguments, Write
from support.long_forms import pair_short_bands

SETTINGS = Settings(0.25)
BF16 = {"dtype": torch.bfloat16}


@pytest.fixture
def gpu():
    with fake_cuda() as fake:
        yield fake


class Call:
    """Uninitialised tensors, with K and V in one token-first buffer, and a full band."""

    def __init__(self, n=200, m=300, heads=8, kv_heads=2, d=128, dv=64, batch=2, **block):
        self.q = torch.empty(batch, n, heads, d, **BF16)
        self.shape = m, batch, kv_heads, d + dv
        k, v = self.packed(torch.bfloat16)
        band = Band(torch.tensor([[[0] * n, [m] * n]], dtype=torch.int32), m)
        self.block = Block(k, v, None, band)._replace(**block)
        out, lse = torch.empty(batch, n, heads, dv, **BF16), torch.empty(batch, heads, n)
        self.result, self.saved = Partial(out, lse), Saved(self.q, out, lse, out.clone(), None)

    def packed(self, dtype, offset=0):
        *rows, size = self.shape
        buffer = torch.full((*rows, size + offset), 3, dtype=dtype)[..., offset:]
        return buffer.transpose(0, 1).tensor_split([self.q.shape[-1]], -1)

    def forward(self, settings=SETTINGS, carry=None):
        step.forward(HOPPER, self.q, self.block, settings, carry or Carry(), self.result)

    def step(self, dtype, into=None):
        return step.Backward(HOPPER, self.saved, SETTINGS).step(self.block, dtype, True, into)


def window_band(n, window):
    ends = torch.arange(1, n + 1, dtype=torch.int32)
    return Band(torch.stack([(ends - window).clamp(0), ends])[None], n)


def assert_describes(tensor_map, x, tokens):
    found = Described.from_buffer_copy(tensor_map)
    assert found.address == x.data_ptr()
    assert list(found.sizes) == [x.shape[i] for i in (3, 1, 2, 0)]
    assert list(found.strides) == [2 * x.stride(i) for i in (1, 2, 0)]
    assert list(found.box) == [64, tokens, 1, 1]


def assert_points_to(field, x):
    strides = field.strides.batch, field.strides.token, field.strides.head
    assert (field.data, strides) == (x.data_ptr(), x.stride()[:3])


def test_a_forward_launch(gpu):
    call = Call()
    carry = Carry(call.result.out.float(), call.result.lse)
    call.forward(Settings(0.25, softcap=4.0), carry)
    call.forward()
    first, second = gpu.launches
    arguments, inputs = first.arguments, first.arguments.inputs
    assert (first.stream, first.blocks) == (gpu.stream, 2 * inputs.items)
    assert (inputs.items, inputs.n, inputs.m, inputs.heads, inputs.group) == (12, 200, 300, 8, 4)
    assert sorted(read_ints(inputs.order, 12)) == list(range(12))
    assert read_ints(inputs.ranges, 400) == [0] * 200 + [300] * 200
    assert (inputs.band_stride, inputs.key_mask, read_ints(inputs.counter, 1)) == (0, None, [0])
    assert (inputs.logit_scale, inputs.tanh_scale) == pytest.approx((5.770780, 1 / 16))
    assert "-DSOFTCAP=1" in first.variant.macros
    assert_describes(inputs.q, call.q, 64)
    assert_describes(inputs.k, call.block.k, 32)  # Each block of a pair loads half of a tile.
    assert_describes(inputs.v, call.block.v, 32)
    assert (arguments.out, arguments.lse) == tuple(x.data_ptr() for x in call.result)
    assert (arguments.carry, arguments.carries_lse) == (carry.out.data_ptr(), 1)
    assert (second.arguments.carry, second.arguments.carries_lse) == (None, 0)
    assert arguments.write == Write.ROUNDED


def test_each_call_describes_its_own_tensors(gpu):
    call = Call()
    first, misaligned = call.q, torch.empty(2, 200, 8, 129, **BF16)[..., 1:]
    heads_first = first.view(2, 8, 200, 128).transpose(1, 2)
    for call.q in (first, first.clone(), heads_first, first):
        call.forward()
        assert_describes(gpu.launches[-1].arguments.inputs.q, call.q, 64)
    with mock.patch.object(launches, "aligned", wraps=launches.aligned) as aligned:
        for call.q in (first, misaligned, misaligned):
            call.forward()
    assert aligned.call_count == 2 * 3  # A copy is made anew each time.


def test_the_only_step_has_its_keys_sampled_as_dq_is_rounded(gpu):
    call = Call(kv_heads=8)
    backward = step.Backward(HOPPER, call.saved._replace(totals=Totals()), SETTINGS)
    backward.step(call.block, torch.bfloat16, True)
    _, main, after = (launch.arguments for launch in gpu.launches)
    assert after.dq == backward.finish().data_ptr()
    assert len(gpu.launches) == 3
    assert (main.centres.stored, after.stored) == (None, None)
    assert_points_to(after.keys.k, call.block.k)
    assert read_ints(after.keys.ranges, 400) == call.block.band.ranges.flatten().tolist()


def test_several_steps_sample_their_own_keys_and_add_no_launch(gpu):
    call = Call(kv_heads=8)
    backward = step.Backward(HOPPER, call.saved._replace(totals=Totals()), SETTINGS)
    for last in (False, True):
        backward.step(call.block, torch.bfloat16, last)
    backward.finish()
    _, first, second, after = (launch.arguments for launch in gpu.launches)
    assert (first.centres.is_first, second.centres.is_first) == (True, False)
    assert first.centres.stored == second.centres.stored == after.stored is not None
    assert after.keys.ranges is None
    assert gpu.launches[1].blocks == MULTIPROCESSORS  # There are only 48 work items.


def test_a_backward_pass(gpu):
    call = Call(kv_heads=8)
    backward = step.Backward(HOPPER, call.saved._replace(dlse=call.saved.lse.clone()), SETTINGS)
    dk, dv = backward.step(call.block, torch.bfloat16, True)
    dq = backward.finish()
    before, main, after = (launch.arguments for launch in gpu.launches)
    assert [launch.blocks for launch in gpu.launches] == [64, 48, 128]
    assert_points_to(before.out, call.saved.out)
    assert_points_to(before.dout, call.saved.dout)
    assert (before.lse, before.deltas) == (call.saved.lse.data_ptr(), backward.delta.data_ptr())
    assert before.dlse not in (None, before.lse)
    assert before.dq_sums.data == main.dq == after.dq_sums.data
    assert (before.dq_sums.n, before.dq_sums.padded_n, before.dq_sums.heads) == (200, 256, 8)
    assert (main.statistics, main.padded_n, main.scale) == (before.statistics, 256, 0.25)
    assert read_ints(main.inputs.ranges, 600) == query_ranges(call.block.band).flatten().tolist()
    assert_describes(main.dout, call.saved.dout, 64)
    assert_describes(main.inputs.k, call.block.k, 128)
    assert_points_to(main.dk, dk)
    assert_points_to(main.dv, dv)
    assert (main.write, after.dq, after.scale) == (Write.ROUNDED, dq.data_ptr(), 0.25)


@pytest.mark.parametrize(
    ("kv_heads", "dtype", "add", "offset", "write", "direct", "left"),
    [
        (8, torch.float32, True, 0, Write.ADD_FLOAT, True, 3),
        (8, torch.float32, False, 0, Write.FLOAT, True, 3),
        (8, torch.bfloat16, False, 0, Write.ROUNDED, True, 3),
        (8, torch.bfloat16, False, 4, Write.ROUNDED, False, None),
        (8, torch.float32, True, 1, Write.FLOAT, False, None),
        # So few tiles are taken by one head at a time, and each head adds its share.
        (2, torch.float32, True, 0, Write.ADD_FLOAT, True, 3),
        (2, torch.float32, False, 0, Write.ADD_FLOAT, True, 0),
        (2, torch.float32, True, 1, Write.ADD_FLOAT, False, 3),
    ],
)
def test_where_gradients_go(gpu, kv_heads, dtype, add, offset, write, direct, left):
    """`into` starts as threes, and holds `left` after a kernel that does nothing."""
    call = Call(kv_heads=kv_heads)
    into = Gradients(*call.packed(dtype, offset), add)
    dk, dv = call.step(dtype, into)
    arguments = gpu.launches[-1].arguments
    assert dk is into.dk
    assert dv is into.dv
    assert arguments.write == write
    assert (arguments.dk.data == dk.data_ptr()) == direct
    if direct:
        assert_points_to(arguments.dk, dk)
        assert_points_to(arguments.dv, dv)
    assert left is None or ((dk == left).all() and (dv == left).all())


def test_shares_that_must_be_rounded_meet_in_zeros_and_are_rounded_by_one_launch(gpu):
    call = Call(kv_heads=2)
    into = Gradients(*call.packed(torch.bfloat16), add=False)
    assert call.step(torch.bfloat16, into)[0] is into.dk
    main, rounding = (launch.arguments for launch in gpu.launches[-2:])
    assert main.write == Write.ADD_FLOAT
    assert (rounding.carry.k.data, rounding.carry.v.data) == (main.dk.data, main.dv.data)
    assert (rounding.sources, rounding.rows) == (0, into.dk.shape[1])
    assert_points_to(rounding.target.k, into.dk)
    assert_points_to(rounding.target.v, into.dv)


@pytest.mark.parametrize(("kv_heads", "shares"), [(8, 1), (2, 4)])
def test_a_deterministic_step_lets_no_two_items_add_to_one_place(gpu, kv_heads, shares):
    call = Call(kv_heads=kv_heads)
    backward = step.Backward(HOPPER, call.saved, SETTINGS._replace(deterministic=True))
    into = Gradients(*call.packed(torch.float32), add=True)
    assert backward.step(call.block, torch.float32, False, into)[0] is into.dk
    assert backward.step(call.block, torch.bfloat16, True)[1].shape == call.block.v.shape
    before, first, second = (launch.arguments for launch in gpu.launches)
    assert f"-DDQ_WRITES={DqWrites.IN_ORDER:d}" in gpu.launches[-1].variant.macros
    assert first.stamps == second.stamps == before.dq_sums.stamps != 0
    assert second.first_stamp >= first.first_stamp + 3  # There are three tiles of keys.
    assert (first.inputs.splits, first.heads_per_item) == (None, 1)
    assert first.write == (Write.ADD_FLOAT if shares == 1 else Write.FLOAT)
    assert second.dk.strides.token == kv_heads * shares * 128


@pytest.mark.parametrize(
    ("keys", "writes", "key_tile"),
    [
        (100, DqWrites.FIRST_STORES, 64),
        (2050, DqWrites.FIRST_STORES, 96),
        (5000, DqWrites.ADD_TO_ZEROS, 96),
    ],
)
def test_queries_that_see_few_keys_get_small_tiles_and_no_zeroing(gpu, keys, writes, key_tile):
    call, settings = Call(d=64), SETTINGS._replace(keys_per_query=keys)
    call.forward(settings)
    step.Backward(HOPPER, call.saved, settings).step(call.block, torch.float32, True)
    forward, before, main = gpu.launches
    assert f"-DKEY_TILE={key_tile}" in forward.variant.macros
    assert f"-DDQ_WRITES={writes:d}" in main.variant.macros
    assert main.arguments.stamps == before.arguments.dq_sums.stamps
    assert bool(main.arguments.stamps) == (writes == DqWrites.FIRST_STORES)


@pytest.mark.parametrize(
    ("d", "keys", "steps", "rounds"),
    [(64, 100, 1, True), (64, 100, 2, False), (64, 5000, 1, False), (128, 100, 1, False)],
)
def test_only_the_one_step_of_a_pass_may_round_its_dq(gpu, d, keys, steps, rounds):
    call = Call(d=d)
    backward = step.Backward(HOPPER, call.saved, SETTINGS._replace(keys_per_query=keys))
    for index in range(steps):
        backward.step(call.block, torch.float32, last=index == steps - 1)
    dq = backward.finish()
    _, *mains, after = (launch.arguments for launch in gpu.launches)
    assert [main.rounded_dq for main in mains] == [dq.data_ptr() if rounds else None] * steps
    assert after.dq == dq.data_ptr()


@pytest.mark.parametrize(("keys", "q_stages"), [(100, 2), (2000, 2), (4000, 1)])
def test_at_a_head_size_of_128_queries_that_see_few_keys_load_earlier(gpu, keys, q_stages):
    Call().forward(SETTINGS._replace(keys_per_query=keys))
    assert f"-DQ_STAGES={q_stages}" in gpu.launches[0].variant.macros


@pytest.mark.parametrize(
    ("keys", "dv", "dtype", "staged"),
    [
        (100, 64, torch.bfloat16, True),
        (100, 60, torch.bfloat16, False),
        (100, 64, torch.float32, False),
        (5000, 64, torch.bfloat16, False),
    ],
)
def test_tma_stores_a_short_items_output_if_it_is_rounded_and_aligned(gpu, keys, dv, dtype, staged):
    call = Call(dv=dv)
    for _ in range(2):  # Each call describes its own output.
        call.result = call.result._replace(out=torch.empty_like(call.result.out, dtype=dtype))
        call.forward(SETTINGS._replace(keys_per_query=keys))
        launch = gpu.launches[-1]
        stages = "-DSTAGE_OUT=1" in launch.variant.macros
        assert (stages and launch.arguments.write == Write.ROUNDED) == staged
        if staged:
            assert_describes(launch.arguments.staged_out, call.result.out, 16)


@pytest.mark.parametrize(("d", "dv"), TUNED)
def test_each_item_of_a_decoding_step_has_one_chunk_of_keys(gpu, d, dv):
    call = Call(n=1, m=4096, d=d, dv=dv)
    backend = mock.Mock(forward=functools.partial(step.forward, HOPPER))
    with mock.patch.object(split_kv, "_choose_split", return_value=split_kv.KvSplit(8, CHUNK_ROWS)):
        split_kv.attend(backend, call.q, call.block.k, call.block.v, None, None, SETTINGS)
    [launch] = gpu.launches
    assert launch.blocks == launch.arguments.inputs.items == 2 * 2 * 8  # Batch, K/V heads, chunks.


@pytest.mark.parametrize(
    ("heads", "window", "cluster"), [(1, None, 2), (1, 128, 1), (6, 128, 2), (3, 192, 1)]
)
def test_blocks_pair_up_unless_that_takes_them_far_outside_the_band(gpu, heads, window, cluster):
    narrowed = {} if window is None else {"band": window_band(4096, window)}
    Call(4096, 4096, heads, 1, **narrowed).forward()
    assert f"-DCLUSTER={cluster}" in gpu.launches[0].variant.macros


@pytest.mark.parametrize(
    ("n", "window", "deterministic", "cluster"),
    [
        (16384, 16384, False, 2),
        (4096, 4096, False, 1),
        (16384, 4096, False, 1),
        (16384, 16384, True, 1),
    ],
)
def test_so_do_those_of_a_backward_step(gpu, n, window, deterministic, cluster):
    call = Call(n, n, 4, 4, batch=1, band=window_band(n, window), spare_sms=7)
    backward = step.Backward(HOPPER, call.saved, SETTINGS._replace(deterministic=deterministic))
    backward.step(call.block, torch.float32, True)
    launch = gpu.launches[-1]
    inputs = launch.arguments.inputs
    assert f"-DCLUSTER={cluster}" in launch.variant.macros
    assert launch.blocks == (MULTIPROCESSORS - 7) // cluster * cluster
    assert set(read_ints(inputs.order, inputs.items)) == set(range(4 * n // (128 * cluster)))
    assert_describes(inputs.k, call.block.k, 128)


@pytest.mark.parametrize(("window", "cluster"), [(777, 2), (100, 1)])
def test_short_inputs_reach_both_backward_forms_of_long_ones(gpu, window, cluster):
    pair_short_bands()
    call = Call(777, 777, band=window_band(777, window))
    settings = SETTINGS._replace(keys_per_query=window)
    step.Backward(LONG_HOPPER, call.saved, settings).step(call.block, torch.float32, True)
    macros = set(gpu.launches[-1].variant.macros)
    assert {f"-DCLUSTER={cluster}", f"-DDQ_WRITES={DqWrites.ADD_TO_ZEROS:d}"} <= macros


def test_a_key_mask_of_any_strides_takes_one_more_launch(gpu):
    key_mask = torch.ones(300, 5, dtype=torch.bool)[:, :2].T
    call = Call(key_mask=key_mask)
    call.forward()
    call.step(torch.float32)
    forward_clip, forward, _, backward_clip, backward = (x.arguments for x in gpu.launches)
    for clip, main, rows in ((forward_clip, forward, 200), (backward_clip, backward, 300)):
        assert (clip.mask, clip.mask_batch_stride, clip.mask_key_stride) == (
            key_mask.data_ptr(),
            1,
            5,
        )
        assert (clip.n, clip.m, clip.by_key, clip.band_stride) == (200, 300, rows == 300, 0)
        assert (main.inputs.key_mask, main.inputs.ranges) == (clip.kept, clip.clipped)
        assert main.inputs.band_stride == 2 * rows
        assert clip.unpadded - clip.clipped == 2 * 2 * rows * 4
        assert clip.kept - clip.unpadded == 2 * 2 * 4


@pytest.mark.parametrize("spare_sms", [0, 4, 7, 28, 1000])
def test_spare_multiprocessors_get_no_block(gpu, spare_sms):
    call = Call(n=3072, m=2048, d=8, dv=8, spare_sms=spare_sms)
    call.forward()
    call.step(torch.float32)
    left = max(2, MULTIPROCESSORS - spare_sms)
    assert gpu.launches[0].blocks == left // 2 * 2
    assert left * 0.9 < gpu.launches[-1].blocks <= left


@pytest.mark.parametrize("d", [64, 128])
def test_a_few_long_items_are_split_though_the_average_query_sees_few_keys(gpu, d):
    Call(16, 32768, d=d).forward(SETTINGS._replace(keys_per_query=500))
    [launch] = gpu.launches
    assert {"-DSTAGE_OUT=1", "-DSPLIT_KV=1"} <= set(launch.variant.macros)
    assert launch.blocks > MULTIPROCESSORS / 2


def test_a_step_with_an_idle_last_round_is_split(gpu):
    call = Call(4096, 8192, 32, 8, d=128, dv=8, batch=1, spare_sms=8)
    call.forward()
    dk, _ = call.step(torch.float32, Gradients(*call.packed(torch.float32), add=False))
    forward, _, backward = gpu.launches
    for launch, whole_items in ((forward, 8 * 43), (backward, 8 * 32)):
        inputs = launch.arguments.inputs
        assert inputs.items > len(set(read_ints(inputs.order, inputs.items))) == whole_items
        last = Split(*read_ints(inputs.splits, 5 * inputs.items)[-5:])
        assert last.skip
        assert not last.take
    assert "-DSPLIT_KV=1" in forward.variant.macros
    assert forward.arguments.partials
    assert not any(read_ints(forward.arguments.arrivals, 16))
    assert backward.arguments.write == Write.ADD_FLOAT
    assert not dk.any()


@pytest.mark.parametrize("key_mask", [None, torch.ones(2, 300, dtype=torch.bool)])
def test_a_launch_is_prepared_once_for_each_stream_and_anew_for_a_graph(gpu, key_mask):
    call = Call(key_mask=key_mask)
    with mock.patch.object(launches, "BoundLaunch", wraps=launches.BoundLaunch) as made:
        for gpu.stream, gpu.capturing in [(1, False), (2, False), (1, False), (1, True), (1, True)]:
            call.forward()
    assert made.call_count == 4
    mains = [launch for launch in gpu.launches if launch.variant.name == "fold_keys"]
    assert [launch.stream for launch in mains] == [1, 2, 1, 1, 1]
    first, other, again, captured, _ = (launch.arguments.inputs.counter for launch in mains)
    assert first == again
    assert len({first, other, captured}) == 3


def test_launches_are_bounded_and_do_not_keep_their_band(gpu):
    call, prepared = Call(), []
    call.forward()
    band = weakref.ref(call.block.band)
    cache = LaunchCache(lambda band, key: prepared.append(key) or [key])
    for key in (*range(LAUNCHES_PER_BAND + 1), 1, 0):
        assert cache.get(band(), key) == [key]
    assert prepared == [*range(LAUNCHES_PER_BAND + 1), 0]
    del call
    gc.collect()
    assert band() is None


def test_a_misspelt_argument_is_an_error():
    with pytest.raises(AttributeError, match="cary"):
        ForwardArguments().cary = 0


def test_a_drivers_error_says_what_failed_and_what_to_do(gpu):
    failure = (real.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)
    with (
        mock.patch.object(driver.driver, "cuModuleLoadData", return_value=failure),
        pytest.raises(RuntimeError, match=r"load fold_keys: .*OUT_OF_MEMORY.*empty_cache"),
    ):
        Call().forward()
    assert gpu.depth == 0
