"""`attention()` in a model of one's own, under each of PyTorch's training tools."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from cases import make_case
from gradients import assert_same, gradients, mean_over_ranks
from oracle import assert_matches, dense, draw, error, expectations, results
from ring_attention import Ring, attention
from ring_attention.checkpointing import keep_attention
from ring_attention.runtime import operators


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.kv, self.out = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.sinks = nn.Parameter(torch.randn(4))

    def forward(self, x, attend):
        q = self.q(x).unflatten(-1, (4, 8))
        k, v = self.kv(x).unflatten(-1, (4, 8)).chunk(2, dim=2)
        return x + self.out(attend(q, k, v, causal=True, sinks=self.sinks).flatten(2))


def _dense(q, k, v, **options):
    return dense(q, k, v, **options)[0]


def _directly(layer, *args):
    return layer(*args)


class Model(nn.Module):
    """Without a ring it uses the oracle's attention, and `wrap` is how it calls a layer."""

    def __init__(self, wrap=_directly):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(20, 32), nn.Linear(32, 20)
        self.layers, self.wrap = nn.ModuleList([Layer(), Layer()]), wrap

    def forward(self, ids, targets, ring=None):
        attend = _dense if ring is None else functools.partial(attention, ring=ring)
        x = self.embed(ids)
        for layer in self.layers:
            x = self.wrap(layer, x, attend)
        return F.cross_entropy(
            self.head(x).float().flatten(0, 1), targets.flatten(), reduction="sum"
        )


def _batch(length=64):
    """Eight rows, with unequal numbers of labels."""
    ids, targets = torch.randint(20, (2, 8, length), generator=torch.Generator().manual_seed(1))
    return ids, targets.masked_fill(torch.arange(length) < 7 * torch.arange(8)[:, None], -100)


def _expected(model, length=64):
    ids, targets = _batch(length)
    (model(ids, targets) / (targets >= 0).sum()).backward()
    return gradients(model)


def _loss(model, ring, rows=slice(None)):
    """This rank's loss, such that the mean over ranks is the mean over all labels."""
    ids, targets = _batch(ring.seq_len)
    total = model(ring.shard(ids[rows]), ring.shard(targets[rows]), ring)
    return total * dist.get_world_size() / (targets >= 0).sum()


def _recompute_all():
    return create_selective_checkpoint_contexts([])


def _offloaded(layer, *args):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return layer(*args)


CHECKPOINTING = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=_recompute_all),
    "keep": functools.partial(checkpoint, use_reentrant=False, context_fn=keep_attention),
    "offloaded": _offloaded,
}


def _freeze(model, *parts):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in parts))
    return model


def _checkpointed(kind):
    frozen = [(), ("0.q", "1.kv")]
    if kind != "reentrant":  # Which needs an input with a gradient.
        frozen += [("embed", "0.q", "0.sinks"), ("embed", "0.kv"), ("embed", "0.q", "0.kv")]
    for parts in frozen:
        model = _freeze(Model(CHECKPOINTING[kind]), *parts)
        _loss(model, Ring(64)).backward()
        assert_same(mean_over_ranks(gradients(model)), _expected(_freeze(Model(), *parts)))


@pytest.mark.parametrize("kind", CHECKPOINTING)
def test_checkpointing_and_frozen_weights(ranks, kind):
    ranks.run(2, _checkpointed, kind)


def _transfers(model):
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as transfer:
        loss = _loss(model, Ring(64))
        forward = transfer.call_count
        loss.backward()
    return forward, transfer.call_count - forward


def _count_transfers():
    forward, backward = _transfers(Model())
    assert forward > 0
    assert _transfers(Model(CHECKPOINTING["non-reentrant"])) == (forward, backward + forward)
    assert _transfers(Model(CHECKPOINTING["keep"])) == (forward, backward)
    assert _transfers(_compiled(Model(CHECKPOINTING["keep"]))) == (forward, backward)


def test_keeping_attention_saves_the_second_trip_round_the_ring(ranks):
    ranks.run(2, _count_transfers)


def _autocast():
    exact = _expected(Model())
    found = {}
    for kind, wrap in {"none": _directly, **CHECKPOINTING}.items():
        model = Model(wrap)
        with torch.autocast("cpu", torch.bfloat16):
            loss = _loss(model, Ring(64))
        loss.backward()
        found[kind] = mean_over_ranks(gradients(model))
        assert_same(found[kind], exact, limit=4 * torch.finfo(torch.bfloat16).eps)
        if kind != "reentrant":  # Its input is a leaf, whose gradients autocast sums in bf16.
            assert_same(found[kind], found["none"])


def test_autocast_with_each_kind_of_checkpointing(ranks):
    ranks.run(2, _autocast)


def _data_parallel(rings):
    mesh = init_device_mesh("cpu", (rings, 4 // rings), mesh_dim_names=("data", "ring"))
    rows = torch.arange(8).chunk(rings)[mesh["data"].get_local_rank()]
    expected = _expected(_freeze(Model(), "1.q"))
    for kind in ("ddp", "fsdp", "hsdp"):
        for micro_batches, wrap in ((1, _directly), (2, CHECKPOINTING["keep"])):
            wrapped = model = _freeze(Model(wrap), "1.q")
            if kind == "ddp":
                wrapped = DistributedDataParallel(model)
            else:  # Weights are sharded over all ranks, or over each ring.
                over = mesh if kind == "hsdp" else init_device_mesh("cpu", (4,))
                for part in (*model.layers, model):
                    fully_shard(part, mesh=over)
            for some in rows.chunk(micro_batches):
                _loss(wrapped, Ring(64, mesh["ring"]), some).backward()
            assert_same(gradients(model), expected)


@pytest.mark.parametrize("rings", [1, 2, 4])
def test_ddp_and_fsdp_on_a_mesh(ranks, rings):
    ranks.run(4, _data_parallel, rings)


def _compiled(model):
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    return model


def _compiled_ddp():
    model = _compiled(Model())
    wrapped = DistributedDataParallel(model)
    for ring, stance in (
        (Ring(64), "default"),
        (Ring(64, layout="striped"), "fail_on_recompile"),
        (Ring(96), "default"),
        (Ring(81, layout="contiguous"), "fail_on_recompile"),
    ):
        model.zero_grad()
        with torch.compiler.set_stance(stance):
            _loss(wrapped, ring).backward()
        assert_same(gradients(model), _expected(Model(), ring.seq_len))


def test_a_new_ring_does_not_recompile(ranks):
    ranks.run(2, _compiled_ddp)


def _check_compiled(case, backend, length, **like):
    torch.compiler.reset()
    tensors, options = make_case(case, length, **like)
    compiled = torch.compile(attention, fullgraph=True, backend=backend)
    found = results(compiled, *tensors, return_lse=True, **options)
    assert_matches(found, expectations(*tensors, **options))


@pytest.mark.parametrize("case", ["causal", "documents by row", "everything"])
def test_compiles_whole_without_a_ring(case):
    _check_compiled(case, "aot_eager", 37)


def test_inductor():
    _check_compiled("documents", "inductor", 37)


@pytest.mark.gpu
def test_inductor_on_the_gpu():
    _check_compiled("documents", "inductor", 300, d=128, device="cuda", dtype=torch.bfloat16)


class _Calls(TorchDispatchMode):
    """Records the arguments that reach the library's operators."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.arguments[operator] = args
        return operator(*args, **kwargs or {})


def _opcheck(case, dtype, in_ring):
    (q, k, v), options = make_case(case, 12, dtype=dtype)
    if in_ring:
        options["ring"] = Ring(12, check=False)  # Or each run would return another call id.
        q, k, v = map(options["ring"].shard, (q, k, v))
    with _Calls() as calls:
        results(attention, q, k, v, return_lse=True, **options)
    torch.library.opcheck(operators.forward, calls.arguments[operators.forward])
    constants = [
        x.detach() if torch.is_tensor(x) else x for x in calls.arguments[operators.backward]
    ]
    torch.library.opcheck(operators.backward, constants)


@pytest.mark.parametrize(
    ("case", "dtype"), [("everything", torch.float32), ("full", torch.bfloat16)]
)
def test_opcheck(case, dtype):
    _opcheck(case, dtype, False)


def test_opcheck_in_a_ring(ranks):
    ranks.run(2, _opcheck, "causal", torch.float32, True)


def test_options_may_be_symbolic():
    def attend(attention, q, k, v, scale):
        n = q.shape[1]
        return attention(q, k, v, causal=n > 1, window=(n // 2, None), scale=scale)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for n, scale in ((9, 0.5), (14, 0.3)):
        tensors = draw(n=n)
        assert error(compiled(attention, *tensors, scale), attend(_dense, *tensors, scale)) < 1e-5
