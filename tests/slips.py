"""What the tests of slips, and of right programs that look like them, have in common."""

import torch

from ring_attention import attention, nn

N = 24


def drawn(seed, n=N):
    return torch.randn(2, n, 2, 4, generator=torch.Generator().manual_seed(seed))


def tokens(seed, n=N):
    return torch.randint(50, (2, n), generator=torch.Generator().manual_seed(seed))


def decoder(seed=0, **options):
    torch.manual_seed(seed)
    return nn.Decoder(50, 8, 2, 2, **options).double()


def attend(ring, whole=None, **options):
    x = ring.shard(drawn(0) if whole is None else whole).requires_grad_()
    return attention(x, x, x, causal=True, ring=ring, **options)
