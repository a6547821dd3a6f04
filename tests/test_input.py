"""What `attention()` and `Ring` refuse, and the spellings that they accept."""

import math
import re

import pytest
import torch

from oracle import assert_matches, check, dense, draw, error, expectations, results
from ring_attention import Ring, attention, decode
from ring_attention.masks.mask import MAX_LENGTH
from ring_kernels.contract import accumulator_dtype

Q, K, V = draw(n=8)
MASK = torch.ones(2, 8, dtype=torch.bool)
LONG = torch.zeros(1, 1, 1, 1).expand(2, MAX_LENGTH + 1, 4, 16)
WIDE = torch.zeros(2, 8, 4, 264)

REFUSALS = [
    ({"q": Q.tolist()}, TypeError, "q is a list"),
    ({"k": K[0]}, ValueError, "k has shape (8, 4, 16)"),
    ({"v": V[:, :7]}, ValueError, "and (2, 7, 4, 16)"),
    ({"k": K[..., :8]}, ValueError, "(2, 8, 4, 8)"),
    ({"q": Q[:1]}, ValueError, "(1, 8, 4, 16)"),
    ({"k": K[:, :, :3], "v": V[:, :, :3]}, ValueError, "q has 4 heads and k has 3"),
    ({"v": V[..., :0]}, ValueError, "head sizes 16 and 0"),
    ({"k": K.half()}, TypeError, "torch.float32, torch.float16 and torch.float32"),
    ({"q": Q.long(), "k": K.long(), "v": V.long()}, TypeError, "torch.int64"),
    ({"v": V.to("meta")}, ValueError, "cpu, cpu and meta"),
    ({"q": LONG}, ValueError, f"{MAX_LENGTH + 1} tokens"),
    ({"key_mask": MASK.float()}, TypeError, "key_mask has dtype torch.float32"),
    ({"key_mask": MASK[:, None]}, ValueError, "key_mask has shape (2, 1, 8)"),
    ({"key_mask": MASK.to("meta")}, ValueError, "key_mask is on meta"),
    ({"key_mask": MASK.tolist()}, TypeError, "key_mask is a list"),
    ({"cu_seqlens": [0, 5, 3, 8]}, ValueError, "cu_seqlens falls from 5 to 3"),
    ({"cu_seqlens": [0, 5, 9]}, ValueError, "cu_seqlens ends at 9"),
    ({"cu_seqlens": [0, 5]}, ValueError, "cu_seqlens ends at 5"),
    ({"cu_seqlens": [-1, 8]}, ValueError, "cu_seqlens starts at -1"),
    ({"cu_seqlens": [0, 2.5, 8]}, TypeError, "cu_seqlens has dtype torch.float32"),
    ({"cu_seqlens": []}, ValueError, "cu_seqlens has shape (0,)"),
    ({"cu_seqlens": 8}, TypeError, "cu_seqlens is 8"),
    ({"cu_seqlens": [[0, 8]] * 3}, ValueError, "cu_seqlens has 3 rows for a batch of 2"),
    ({"kv_cu_seqlens": [0, 8]}, ValueError, "kv_cu_seqlens was given without cu_seqlens"),
    ({"cu_seqlens": [0, 8], "kv_cu_seqlens": [0, 2, 8]}, ValueError, "kv_cu_seqlens has 2"),
    ({"q": Q[:, :5], "cu_seqlens": [0, 5]}, ValueError, "but there are 8 keys"),
    ({"softcap": -1}, ValueError, "softcap is -1"),
    ({"softcap": 0.0}, ValueError, "softcap is 0.0"),
    ({"softcap": math.nan}, ValueError, "softcap is nan"),
    ({"softcap": math.inf}, ValueError, "softcap is inf"),
    ({"scale": math.nan}, ValueError, "scale is nan"),
    ({"scale": torch.tensor(0.5)}, TypeError, "scale is tensor(0.5000)"),
    ({"window": 4}, TypeError, "window is 4"),
    ({"window": (1.5, 0)}, TypeError, "window is (1.5, 0)"),
    ({"sinks": torch.zeros(3)}, ValueError, "sinks has shape (3,)"),
    ({"sinks": torch.zeros(4, dtype=torch.int32)}, TypeError, "sinks has dtype torch.int32"),
    ({"dropout": 1.5}, ValueError, "dropout is 1.5"),
    ({"dropout": math.nan}, ValueError, "dropout is nan"),
    ({"dropout": True}, TypeError, "dropout is True"),
    ({"seed": 0.5}, TypeError, "seed is 0.5"),
    ({"seed": 2**64}, ValueError, f"seed is {2**64}"),
    ({"seed": torch.zeros(2).long()}, TypeError, "seed has dtype torch.int64 and shape (2,)"),
    ({"seed": torch.tensor(1, device="meta")}, ValueError, "seed is on meta"),
    ({"alibi_slopes": [1.0] * 4}, TypeError, "alibi_slopes is a list"),
    ({"alibi_slopes": torch.ones(3)}, ValueError, "alibi_slopes has shape (3,)"),
    ({"alibi_slopes": torch.ones(3, 4)}, ValueError, "alibi_slopes has shape (3, 4)"),
    ({"alibi_slopes": torch.ones(4).long()}, TypeError, "alibi_slopes has dtype torch.int64"),
    ({"alibi_slopes": torch.ones(4).requires_grad_()}, ValueError, "requires a gradient"),
    ({"bucket_size": 0}, ValueError, "bucket_size is 0"),
    ({"backend": "flash"}, ValueError, "backend='flash' is unknown"),
    ({"backend": ["cuda"]}, TypeError, "backend is ['cuda']"),
    ({"backend": "cuda"}, RuntimeError, "the tensors are on cpu"),
    ({"q": WIDE, "k": WIDE, "backend": "triton"}, RuntimeError, "float32 is 256, not 264"),
    ({"ring": 2}, TypeError, "ring is a int"),
    ({"ring": Ring(9)}, ValueError, "q has 8 tokens, but rank 0 holds 9"),
    ({"kv_ring": Ring(8)}, ValueError, "kv_ring was given without ring"),
]


@pytest.mark.parametrize(("changes", "kind", "words"), REFUSALS, ids=[x[2] for x in REFUSALS])
def test_an_error_names_the_argument_its_value_and_the_fix(changes, kind, words):
    with pytest.raises(kind, match=re.escape(words) + r".*\. (Pass|Use|Give|Move|End) "):
        attention(**{"q": Q, "k": K, "v": V, **changes})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"seq_len": -1}, "seq_len is -1"),
        ({"seq_len": 8.0}, "seq_len is 8.0"),
        ({"seq_len": MAX_LENGTH + 1}, f"from 0 to {MAX_LENGTH}"),
        ({"group": "world"}, "group is 'world'"),
        ({"layout": "spiral"}, "layout='spiral' is unknown"),
        ({"layout": torch.ones(8, dtype=torch.int64)}, "layout names rank 1"),
        ({"layout": torch.zeros(7, dtype=torch.int64)}, "layout has shape (7,)"),
        ({"cu_seqlens": [0, 7]}, "cu_seqlens ends at 7"),
    ],
)
def test_a_bad_ring_is_refused(changes, words):
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        Ring(**{"seq_len": 8, **changes})


@pytest.mark.parametrize("name", ["dropout_p", "attn_mask", "window_size"])
def test_an_unknown_keyword_is_refused(name):
    with pytest.raises(TypeError, match=name):
        attention(Q, K, V, **{name: 0.3})


@pytest.mark.parametrize("loss", [torch.sum, lambda x: x.square().sum()])
def test_double_backward_is_refused(loss):
    q = Q.clone().requires_grad_()
    (dq,) = torch.autograd.grad(loss(attention(q, K, V)), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (dq.square().sum() + q.sum()).backward()


@pytest.mark.parametrize("sinks", [None, torch.arange(4.0)])
@pytest.mark.parametrize("shapes", [{"batch": 0}, {"n": 0}, {"n": 0, "m": 5}, {"m": 0}])
def test_empty_input_gives_empty_or_zero_results(shapes, sinks):
    q, k, v = draw(**{"n": 8, **shapes})
    key_mask = torch.ones(k.shape[:2], dtype=torch.bool)
    found = check(q, k, v, causal=True, key_mask=key_mask, sinks=sinks)
    assert found["out"].shape == q.shape
    assert not any(found[name].any() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ordinary_spellings_mean_the_same(device):
    tensors, cuts = draw(n=8, device=device), [0, 3, 8]
    key_mask = (torch.arange(16, device=device) % 3 > 0).view(2, 8)
    usual = {"cu_seqlens": cuts, "key_mask": key_mask, "softcap": 2.0, "window": (4, None)}
    expected = check(*tensors, backend="reference", **usual)
    for changes in [
        {"key_mask": key_mask.long()},
        {"key_mask": key_mask.to(torch.uint8) * 7},
        {"cu_seqlens": tuple(cuts)},
        {"cu_seqlens": [0, 0, 3, 3, 3, 8, 8]},
        {"cu_seqlens": [cuts, [0, 3, 3, 8]]},
        {"cu_seqlens": [torch.tensor(cuts)] * 2},
        {"cu_seqlens": torch.tensor(cuts, dtype=torch.int32)},
        {"cu_seqlens": torch.tensor(cuts, dtype=torch.int32, device=device)},
        {"cu_seqlens": torch.tensor([cuts], device=device)},
        {"softcap": 2},
        {"window": [4, 2**62]},
    ]:
        found = results(
            attention, *tensors, backend="reference", return_lse=True, **usual | changes
        )
        assert all(torch.equal(found[name], x) for name, x in expected.items()), changes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("huge", [math.inf, 3e38])
def test_an_infinite_sink_takes_all_of_the_weight(device, dtype, huge):
    tensors = draw(n=40, d=64, dtype=dtype, device=device)
    sinks = torch.tensor([huge, -math.inf, 1, 2], device=device).to(accumulator_dtype(dtype))
    found = results(attention, *tensors, sinks=sinks, causal=True, return_lse=True)
    # A sink of 10,000 is as good as infinite, except in the log-sum-exp itself.
    limit = expectations(*tensors, sinks=sinks.clamp(max=1e4), causal=True)
    assert (found["lse"][:, 0] == sinks[0]).all()
    found["lse"][:, 0] = 1e4
    assert_matches(found, limit)
    assert not found["out"][:, :, 0].any()
    out = decode(*tensors, sinks=sinks)
    assert not out[:, :, 0].any()
    assert torch.equal(out, decode(*tensors, sinks=sinks.clamp(max=1e4)))


@pytest.mark.parametrize("ring", [None, Ring(8)])
def test_boundaries_that_are_changed_in_place_are_read_again(ring):
    cuts = torch.tensor([0, 3, 8])
    for cut, alias in ((3, cuts), (5, cuts), (2, cuts.data), (6, cuts.numpy()), (3, cuts)):
        alias[1] = cut
        exact, _ = dense(Q, K, V, cu_seqlens=[0, cut, 8])
        assert error(attention(Q, K, V, cu_seqlens=cuts, ring=ring), exact) < 1e-5
    out = attention(Q.clone().requires_grad_(), K, V, cu_seqlens=cuts, ring=ring)
    cuts[1] = 9
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    with pytest.raises(ValueError, match="falls from 9 to 8"):
        attention(Q, K, V, cu_seqlens=cuts, ring=ring)
