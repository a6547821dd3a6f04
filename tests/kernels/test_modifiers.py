"""Dropout and ALiBi in the step contract, against dense float64 attention; and dropout's bits."""

import itertools
import math
from typing import NamedTuple

import pytest
import torch

import triton_interpreter
from oracle import draw, error
from ring_kernels.band import Band
from ring_kernels.choice import choose, unsupported_reason
from ring_kernels.contract import Block, Carry, Features, Partial, Positions, Saved, Settings
from ring_kernels.reference import dropout_keeps, dropout_words
from ring_kernels.tables import DeviceTable

interpreted = triton_interpreter.interpreted
WORD = 2**32


def philox(counter, seed):
    """Philox4x32-10 on Python's integers."""
    key = divmod(seed % WORD**2, WORD)[::-1]
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * counter[0], WORD)
        high1, low1 = divmod(0xCD9E8D57 * counter[2], WORD)
        counter = high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0
        key = (key[0] + 0x9E3779B9) % WORD, (key[1] + 0xBB67AE85) % WORD
    return counter


def test_the_oracles_philox_gives_the_published_answers():
    assert philox((0,) * 4, 0) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert philox((WORD - 1,) * 4, -1) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)


def expected_keeps(seed, dropout, batch, heads, queries, keys):
    counters = itertools.product(range(batch), heads, queries.tolist())
    of_queries = torch.tensor([philox((i, head, row, 0), seed)[:2] for row, head, i in counters])
    of_keys = torch.tensor([philox((j, 0, 0, 1), seed)[:2] for j in keys.tolist()])
    uniform = (of_queries @ of_keys.T + WORD // 2) % WORD / torch.tensor(WORD).double()
    return (uniform >= dropout).view(batch, len(heads), len(queries), len(keys))


class ModifiedCase(NamedTuple):
    dropout: float = 0.0
    slope_rows: int = 0  # 0 for no ALiBi.
    softcap: float | None = None
    masked: bool = False
    start: int = 0  # The first position.
    first_head: int = 0
    seed: int = -0x123456789ABCDEF


CASES = {
    "dropout": ModifiedCase(dropout=0.1),
    "alibi": ModifiedCase(slope_rows=1),
    "everything": ModifiedCase(0.5, 2, 3.0, masked=True, start=2**31 - 9000, first_head=6, seed=7),
    "all dropped": ModifiedCase(dropout=1.0),
}


class ModifiedStep:
    """Two batch rows of scattered queries, which see a window of scattered keys in two blocks."""

    def __init__(self, case, backend, device, dtype, n, d, heads=4):
        self.case, self.settings = case, Settings(d**-0.5, case.softcap, 32, case.dropout)
        self.kernels = choose(
            backend, torch.device(device), Features(dtype, d, d, modifiers=("dropout",))
        )
        torch.manual_seed(0)
        m, like = n + 37, {"device": device, "dtype": dtype}
        self.q, self.k, self.v = draw(2, n, heads, d, m=m, kv_heads=heads // 2, **like)
        self.dout, self.dlse = torch.randn_like(self.q), torch.randn(2, heads, n).to(device)
        self.key_mask = (torch.rand(2, m) > 0.2 * case.masked).to(device)
        self.k, self.v = (x * self.key_mask[..., None, None] for x in (self.k, self.v))

        self.queries = case.start + torch.randperm(2 * m)[:n].sort().values
        self.keys = case.start + torch.randperm(2 * m)[:m].sort().values
        self.aligned = self.queries + torch.tensor([[-40], [9]])[: max(case.slope_rows, 1)]
        self.seed, self.slopes = torch.tensor([case.seed], device=device), None
        if case.slope_rows:
            self.slopes = (torch.rand(case.first_head + heads, case.slope_rows).T / 8).to(device)

        ends = torch.arange(n) + 30
        self.ranges = torch.stack([(ends - 3 * n // 4).clamp(min=0), ends])[None].int()
        self.blocks = [self.block(0, m // 4), self.block(m // 4, m)]

    def block(self, first, stop):
        return Block(
            self.k[:, first:stop],
            self.v[:, first:stop],
            self.key_mask[:, first:stop] if self.case.masked else None,
            Band(self.ranges.clamp(first, stop) - first, stop - first),
            positions=Positions(
                *map(DeviceTable, (self.queries, self.keys[first:stop], self.aligned))
            ),
            seed=self.seed if self.case.dropout else None,
            alibi_slopes=self.slopes,
            first_head=self.case.first_head,
        )

    def run(self):
        """The output, the log-sum-exp, dQ, dK and dV."""
        q, kernels, (first, second) = self.q, self.kernels, self.blocks
        wide = torch.promote_types(q.dtype, torch.float32)
        lse = torch.empty_like(self.dlse, dtype=wide)
        out, running = (torch.empty_like(q, dtype=x) for x in (kernels.output_dtype(q.dtype), wide))
        kernels.forward(q, first, self.settings, Carry(), Partial(running, lse))
        kernels.forward(q, second, self.settings, Carry(running, lse), Partial(out, lse))
        backward = kernels.Backward(Saved(q, out, lse, self.dout, self.dlse), self.settings)
        shares = [backward.step(block, wide, block is second) for block in self.blocks]
        return out, lse, backward.finish(), *(torch.cat(x, 1) for x in zip(*shares, strict=True))

    def exact(self):
        case, heads, index = self.case, self.q.shape[2], torch.arange(len(self.keys))
        leaves = [x.cpu().double().requires_grad_() for x in (self.q, self.k, self.v)]
        k, v = (x.repeat_interleave(2, 2) for x in leaves[1:])
        scores = torch.einsum("bihd,bjhd->bhij", leaves[0], k) * self.settings.scale
        if case.softcap:
            scores = case.softcap * (scores / case.softcap).tanh()
        if self.slopes is not None:
            slopes = self.slopes.cpu().double()[:, case.first_head :, None, None]
            scores = scores - slopes * (self.aligned[:, None, :, None] - self.keys).abs()
        start, end = self.ranges[0, :, :, None]
        seen = (start <= index) & (index < end) & self.key_mask.cpu()[:, None, None]
        scores = scores.masked_fill(~seen, -math.inf)
        weights, lse = scores.softmax(-1), scores.logsumexp(-1)
        if case.dropout:
            own = range(case.first_head, case.first_head + heads)
            keeps = expected_keeps(int(self.seed), case.dropout, 2, own, self.queries, self.keys)
            weights = weights * keeps / (1 - case.dropout or 1)
        out = torch.einsum("bhij,bjhd->bihd", weights, v)
        upstream = [x.cpu().double() for x in (self.dout, self.dlse)]
        return out, lse, *torch.autograd.grad((out, lse), leaves, upstream)

    def check(self, found):
        dtype = self.q.dtype
        limit = {torch.float64: 1e-12, torch.float32: 1e-5}.get(dtype, torch.finfo(dtype).eps)
        errors = [error(x, ref) for x, ref in zip(found, self.exact(), strict=True)]
        assert all(x < limit for x in errors), errors


def check_case(name, *how):
    step = ModifiedStep(CASES[name], *how)
    step.check(step.run())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_the_reference(name, dtype):
    check_case(name, "reference", "cpu", dtype, 70, 16)


@pytest.mark.parametrize(
    ("name", "dtype", "n", "heads"),
    [
        ("dropout", torch.float32, 135, 2),
        ("alibi", torch.float32, 70, 2),
        ("everything", torch.float16, 70, 4),
        ("all dropped", torch.float16, 20, 2),
    ],
)
def test_tritons_interpreter(interpreted, name, dtype, n, heads):
    interpreted(check_case, name, "triton", "cpu", dtype, n, 16, heads)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "backend", "dtype", "d"),
    [
        ("dropout", "triton", torch.bfloat16, 128),
        ("alibi", "triton", torch.bfloat16, 128),
        ("everything", "triton", torch.float16, 64),
        ("everything", "triton", torch.bfloat16, 256),
        ("everything", "triton", torch.float32, 32),
        ("everything", "reference", torch.float64, 16),
    ],
    ids=str,
)
def test_on_a_gpu(name, backend, dtype, d):
    if reason := unsupported_reason(backend, torch.device("cuda", 0), Features(dtype, d, d)):
        pytest.skip(reason)
    check_case(name, backend, "cuda:0", dtype, 500, d)


@pytest.mark.gpu
@pytest.mark.parametrize(("arch", "d"), [(86, 128), (100, 256)])
def test_another_gpus_tiles_and_its_loads_without_tma(monkeypatch, arch, d):
    targets = pytest.importorskip("ring_kernels.triton.targets")
    if targets.target_of(torch.device("cuda", 0)).arch != 90:
        pytest.skip("only Hopper stands in for other GPUs")
    monkeypatch.setattr(targets, "target_of", lambda device: targets.TritonTarget(arch, 132))
    check_case("everything", "triton", "cuda:0", torch.bfloat16, 500, d)


@pytest.mark.gpu
def test_a_graph_follows_its_seed_and_the_host_never_waits():
    step = ModifiedStep(CASES["dropout"], "triton", "cuda:0", torch.bfloat16, 500, 128)
    step.run()  # Compiling may synchronise.
    torch.cuda.set_sync_debug_mode("error")
    try:
        step.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step.run()
    for seed in (1, 2**63 - 1):
        step.seed.fill_(seed)
        graph.replay()
        step.check(found)


def drawn(seed=0, dropout=0.5, batch=1, heads=1, n=1024, stride=1):
    """The reference's bits for `n` queries and keys, scaled to a mean of 0 and a variance of 1."""
    tokens = torch.arange(n) * stride
    words = dropout_words(torch.tensor(seed), batch, range(heads), tokens, tokens)
    keeps = dropout_keeps(*words, Settings(1.0, dropout=dropout))
    return (keeps.float() - (1 - dropout)) / math.sqrt(dropout * (1 - dropout))


def assert_normal(scores):
    """They could be standard normal: in their mean, their spread and their largest."""
    count = scores.numel()
    assert abs(scores.mean()) < 4.5 / math.sqrt(count)
    assert abs(scores.square().mean() - 1) < 4.5 * math.sqrt(2 / count)
    assert scores.abs().max() < math.sqrt(2 * math.log(count)) + 1.7


def assert_independent(bits):
    """Tests of a square of `drawn` bits, which are sensitive to the structure of a product."""
    n = len(bits)
    pairs = torch.ones(n, n, dtype=torch.bool).triu(1)
    for x in (bits, bits.T):
        assert_normal(x.sum(1) / math.sqrt(n))
        assert_normal((x @ x.T)[pairs] / math.sqrt(n))  # Every two rows.
        assert_normal((x[:-2:3] * x[1:-1:3] * x[2::3]).sum(1) / math.sqrt(n))
    rectangles = bits[::2, ::2] * bits[::2, 1::2] * bits[1::2, ::2] * bits[1::2, 1::2]
    assert abs(rectangles.mean()) < 4.5 / (n / 2)
    # No frequency stands out, and no direction: the limit of the norm is 2 sqrt(n).
    assert torch.fft.rfft2(bits).abs().square().max() / n**2 < math.log(n**2) + 8
    assert torch.linalg.matrix_norm(bits, 2) < 2.04 * math.sqrt(n)


@pytest.mark.parametrize(
    ("seed", "dropout", "stride"), [(0, 0.5, 1), (1, 0.1, 1), (-1, 0.8, 2**21)]
)
def test_the_bits_are_independent(seed, dropout, stride):
    assert_independent(drawn(seed, dropout, stride=stride)[0, 0])


def test_those_tests_fail_a_cheaper_hash():
    tokens = torch.arange(1024)
    of_queries, of_keys = dropout_words(torch.tensor(0), 1, range(1), tokens, tokens)
    a, c = of_queries[0, 0, 0, :, None], of_keys[0]
    for draws in (a + c, a ^ c, a * tokens.int()):
        with pytest.raises(AssertionError):
            assert_independent((draws >= 0).float() * 2 - 1)


def test_seeds_batch_rows_and_heads_are_unrelated():
    seeds = (0, 1, 2, 2**32, 2**32 + 1, -(2**63))
    bits = torch.stack([drawn(seed, batch=3, heads=4, n=128) for seed in seeds]).flatten(0, 2)
    pairs = torch.ones(len(bits), len(bits), dtype=torch.bool).triu(1)
    assert_normal(torch.einsum("aij,bij->ab", bits, bits)[pairs] / 128)
    # Nor is a mask like its own transpose, with which it shares each product twice.
    assert_normal((bits * bits.mT).triu(1).sum((1, 2)) / math.sqrt(128 * 127 / 2))


@pytest.mark.parametrize("dropout", [1e-4, 0.1, 0.9999])
def test_the_rate_is_not_rounded_to_a_few_bits(dropout):
    assert abs(drawn(dropout=dropout, n=2048).mean()) < 4 / 2048
