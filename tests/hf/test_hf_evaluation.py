"""The logits that `preprocess_logits_for_metrics` gets, against whole ones."""

import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("transformers")

from ring_attention import Ring
from ring_attention.hf.sharded_logits import sharded_logits, whole

WIDTH = 11


def _label_log_probs(x, labels):
    return x[:, :-1].float().log_softmax(-1).gather(2, labels[:, 1:, None].clamp(min=0))


def _changed_through_a_slice(x, _):
    later = x[:, 1:]
    later[..., 3] = 9
    return x.argmax(-1), later.amax(-1)


BY_TOKEN = [
    lambda x, _: (x[0] if isinstance(x, tuple) else x).argmax(dim=-1),
    lambda x, _: torch.argmax(x.detach(), 2),
    lambda x, _: x[..., :-1, :].contiguous().argmax(-1, keepdim=True),
    lambda x, _: x[:, 1:][:, -3:, :].max(-1).indices,
    lambda x, _: x[:, 5:1].sum(-1),
    lambda x, _: tuple(x.topk(3)),
    lambda x, _: torch.topk(x.to(torch.float64) / 0.7, k=2, dim=-1).values,
    lambda x, _: x[:, :, [4, 2]].softmax(-1)[:, -1],
    lambda x, _: -(F.softmax(x, dim=-1) * F.log_softmax(x, dim=-1)).sum(-1),
    lambda x, labels: x.logsumexp(-1).cumsum(1) * x.size(-1) + labels.roll(1, 1) * len(x),
    _label_log_probs,
]
ACROSS_TOKENS = [
    lambda x, _: x.argmax(1),
    lambda x, _: x.max(),
    lambda x, _: x.softmax(dim=1).sum(-1),
    lambda x, _: x[:, -1],
    lambda x, _: x[:, ::2].argmax(-1),
    lambda x, _: (x[:, 1:] - x[:, :-1]).sum(-1),
    lambda x, _: (x * torch.arange(x.shape[1])[:, None]).sum(-1),
    lambda x, _: torch.tensor(x.cpu().numpy()),
    lambda x, _: torch.as_tensor(x, dtype=torch.float64),
    lambda x, _: torch.tensor(x),
    lambda x, _: x[torch.tensor([1, 0]).numpy(), 1:],
    lambda x, _: torch.cat([x, x], dim=1).mean(-1),
    lambda x, labels: F.cross_entropy(x.mT, labels, reduction="none"),
    _changed_through_a_slice,
]


def _compare(length, padded):
    generator = torch.Generator().manual_seed(0)
    ring = Ring(max(length, 3), layout="zigzag")
    logits = torch.randn(2, ring.seq_len, WIDTH, generator=generator)
    labels = torch.randint(WIDTH, (2, length), generator=generator)
    labels = F.pad(labels, (0, padded - length), value=-100)
    for number, function in enumerate([*BY_TOKEN, *ACROSS_TOKENS]):
        plain = F.pad(logits[:, :length], (0, 0, 0, padded - length), value=-100)
        with (
            mock.patch.object(Ring, "unshard", autospec=True, side_effect=Ring.unshard) as unshard,
            warnings.catch_warnings(record=True) as warned,
        ):
            warnings.simplefilter("always")
            found = function(sharded_logits(ring.shard(logits), ring, length, padded), labels)
        torch.testing.assert_close(found, function(plain, labels), msg=f"function {number}")
        gathered = any(call.args[1].shape[2:] == (WIDTH,) for call in unshard.call_args_list)
        advised = any("logits.argmax(-1)" in str(warning.message) for warning in warned)
        assert gathered == advised == (function in ACROSS_TOKENS), number

    unreduced = sharded_logits(ring.shard(logits), ring, length, padded)[:, 1:].softmax(-1)
    expected = F.pad(logits[:, :length], (0, 0, 0, padded - length), value=-100)[:, 1:].softmax(-1)
    torch.testing.assert_close(whole(unreduced), expected)


@pytest.mark.parametrize(("length", "padded"), [(10, 10), (10, 13), (2, 2), (2, 6)])
def test_any_function_is_right_and_only_one_across_tokens_gathers(ranks, length, padded):
    ranks.run(3, _compare, length, padded)
