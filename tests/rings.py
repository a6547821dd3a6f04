"""What each rank of a real ring runs, on any device: the bodies of the CPU and the GPU tests."""

import itertools
import time
from unittest import mock

import torch
import torch.distributed as dist

from cases import make_case
from oracle import check_ring, draw, error
from ring_attention import Ring, attention
from ring_attention.planning import planner, schedule
from ring_attention.planning.schedule import Chunks, Schedule
from ring_attention.transport import hardware
from ring_attention.transport.distributed import Distributed
from support.stand_ins import run_threads

LAYOUTS = ("contiguous", "striped", "zigzag", "balanced", "owners")
STRATEGIES = ("ring", "gather")


def make_ring(length, layout, group=None, **options):
    """`layout="owners"` deals runs of random lengths at random, and none to rank 1."""
    if layout == "owners":
        generator = torch.Generator().manual_seed(length)
        ranks = torch.randint(dist.get_world_size(), (7,), generator=generator)
        runs = torch.randint(7, (length,), generator=generator).sort().values
        layout = ranks.masked_fill(ranks == 1, 0 if dist.get_world_size() > 2 else 1)[runs]
    return Ring(length, group, layout=layout, **options)


CHUNKS = ("heads", "keys", "peers", "own", "mixed")


def chunked(by):
    """Short shards would be gathered whole. This cuts them in one of the ways of `CHUNKS`."""

    def choose(model):
        heads = Chunks("heads", (1,) * model.load.kv_heads)
        keys, peers = Chunks("keys", (1, 2, 1)), Chunks("keys", (1,) * 9)
        passes = {
            "heads": (heads, heads),
            "keys": (keys, keys),
            "peers": (peers, peers),
            "own": (Chunks("keys", (0, 1)), Chunks("keys", (0, 1, 0))),
            "mixed": (heads, Chunks("keys", (0, 1, 1, 0))),
        }
        return Schedule("gather", model.width, *passes[by])

    return mock.patch.object(planner, "_choose_chunks", choose)


def in_halves():
    """A head split then runs as two halves of the heads wherever they divide."""
    return mock.patch.object(schedule, "HALVED_BYTES", 0)


def in_nodes_of(size):
    """A group that first meets inside has such nodes, even if its ranks share one GPU."""
    describe, node = hardware.describe, f"node {dist.get_rank() // size}"
    return mock.patch.object(hardware, "describe", lambda gpu: describe(gpu)._replace(node=node))


def check_cases(names, layout, n, like, *, backend="auto", group=None, drop=(), **spread):
    """Check the cases called `names` against float64. `like` is for `make_case`."""
    for name in names:
        (q, k, v), options = make_case(name, n, **like)
        options = {key: value for key, value in options.items() if key not in drop}
        masks = {key: options.get(key) for key in ("mask", "cu_seqlens")}
        ring = make_ring(n, layout, group, **masks, **spread)
        kv_ring = None if k.shape[1] == n else make_ring(k.shape[1], layout, group)
        try:
            check_ring(ring, q, k, v, kv_ring=kv_ring, backend=backend, **options)
        except AssertionError as failure:
            raise AssertionError(f"{name}, {layout}, {spread}: {failure}") from None


class Delayed(Distributed):
    """Makes transfers or kernels late, and fills each buffer with NaN until its message lands."""

    def __init__(self, late):
        super().__init__(dist.group.WORLD)
        self.late, self.unposted = late, []

    def _catch_up(self, post):
        while post in self.unposted:
            self.unposted.pop(0)()()

    def exchange(self, sends, receives, *manner):
        post = super().exchange
        return self._delay(lambda: post(sends, receives, *manner), [x for _, x in receives], sends)

    def _delay(self, post, buffers, sends):
        for x in buffers:
            x.view(-1).view(torch.uint8).fill_(0xFF)  # NaN in every float type.
        on_gpu = any(x.is_cuda for x in (*buffers, *(x for _, x in sends)))
        if self.late == "kernels":
            wait = post()
            pause(on_gpu, 1 + self.rank)
            return wait
        if not on_gpu:  # Messages match in order, so a wait first posts all that came before it.
            self.unposted.append(post)
            return lambda: self._catch_up(post)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # NCCL starts behind the stream that posts.
            pause(on_gpu, 1 + self.rank)
            return post()


def pause(on_gpu, milliseconds):
    if on_gpu:
        torch.cuda._sleep(2_000_000 * milliseconds)
    else:
        time.sleep(milliseconds / 1e3)


def check_delayed(n, like, backend="auto"):
    for late in ("transfers", "kernels"):
        how = {"backend": backend, "group": Delayed(late)}
        check_cases(["holes"], "zigzag", n, like, strategy="ring", head_split=1, **how)
        for by, name in zip(CHUNKS, itertools.cycle(("documents", "holes", "causal"))):
            with chunked(by):
                check_cases([name], "balanced", n, like, strategy="gather", head_split=1, **how)
        check_cases(["causal"], "zigzag", n, like, head_split=2, **how)
        how["group"].close()


def check_sampled_rows(n, size, device, rows=24):
    """A causal bf16 ring of threads over more tokens than dense attention could check."""
    generator = torch.Generator(device).manual_seed(0)
    q, k, v, dout = (
        torch.randn(1, n, heads, 64, generator=generator, device=device, dtype=torch.bfloat16)
        for heads in (8, 2, 2, 8)
    )

    def on_rank(transport):
        ring = Ring(n, transport)
        leaves = [ring.shard(x).requires_grad_() for x in (q, k, v)]
        out, lse = attention(*leaves, causal=True, ring=ring, return_lse=True)
        grads = torch.autograd.grad(out, leaves, ring.shard(dout))
        return ring.positions, out.detach(), lse.detach().mT, *grads

    positions, *shards = zip(*run_threads(size, on_rank), strict=True)
    order = torch.cat(positions).argsort().to(device)
    out, lse, dq, dk, dv = (torch.cat(parts, dim=1)[0, order] for parts in shards)

    # From here on, `(kv_heads, tokens, group, size)` in float64.
    def grouped(x):
        return x.reshape(n, 2, -1, x.shape[-1]).transpose(0, 1).double().contiguous()

    q, k, v, dout, out, lse = map(grouped, (q[0], k[0], v[0], dout[0], out, lse[..., None]))
    q, k, v = q / 8, k[:, :, 0], v[:, :, 0]
    stride = n // rows
    picks = torch.randint(1, stride, (rows,), generator=torch.Generator().manual_seed(0))
    delta = (dout * out).sum(-1, keepdim=True)
    for i in (torch.arange(rows) * stride + picks).tolist():
        keys, values = k[:, : i + 1], v[:, : i + 1]
        scores = q[:, i] @ keys.mT
        weights, dweights = scores.softmax(-1), dout[:, i] @ values.mT
        dscores = weights * (dweights - (weights * dweights).sum(-1, keepdim=True))
        expected = {"out": (out[:, i], weights @ values), "dq": (dq[i], dscores @ keys / 8)}
        assert error(lse[:, i, :, 0], scores.logsumexp(-1)) < 1e-5, f"lse of row {i}"

        # A key's gradients need every later row's statistics: the ring's, sampled just above.
        queries, upstream = q[:, i:].flatten(1, 2), dout[:, i:].flatten(1, 2)
        weights = (queries @ k[:, i, :, None] - lse[:, i:].flatten(1, 2)).exp()
        dscores = weights * (upstream @ v[:, i, :, None] - delta[:, i:].flatten(1, 2))
        expected.update(dk=(dk[i], dscores.mT @ queries), dv=(dv[i], weights.mT @ upstream))
        for name, (found, exact) in expected.items():
            # Whole tensors are off by about 2.4e-3 in bf16, and single rows scatter around that.
            assert error(found.flatten(), exact.flatten()) < 8e-3, f"{name} of row {i}"


def check_no_synchronisation(n, like, backend):
    """Planning, both passes and every strategy leave the host free to run ahead of the GPU."""
    q, k, v = draw(n=n, kv_heads=2, **like)
    key_mask = torch.ones(2, n, dtype=torch.bool, device=q.device)
    spreads, rings = ({"strategy": "ring"}, {"strategy": "gather"}, {"head_split": 2}), {}
    # The first round compiles and connects. The second plans for new documents, except on cuDNN,
    # whose mask plans are read by the host.
    for mode, cut in (("default", n // 3), ("error", n // 3 + 5 * (backend != "cudnn"))):
        for index, spread in enumerate(spreads):
            if q.is_cuda:
                torch.cuda.set_sync_debug_mode(mode)
            try:
                ring = rings.setdefault((cut, index), Ring(n, cu_seqlens=[0, cut, n], **spread))
                leaves = [ring.shard(x).requires_grad_() for x in (q, k, v)]
                options = {"key_mask": ring.shard(key_mask), "ring": ring, "backend": backend}
                out = attention(*leaves, causal=True, **options)
                grads = torch.autograd.grad(out, leaves, torch.ones_like(out))
            finally:
                if q.is_cuda:
                    torch.cuda.set_sync_debug_mode("default")
            assert all(grad.isfinite().all() and grad.any() for grad in grads)
