"""The cases of the kernel benchmark, how each contender runs one, and its float64 answer."""

import functools
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ring_attention import attention, masks
from ring_attention.planning.workloads import shared_prompt
from ring_kernels.contract import Settings
from ring_kernels.reference import dropout_keeps, dropout_words

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # Tokens come before heads.
OURS = ("cuda", "triton")
# Our backend over cuDNN's interval-mask kernels, and those kernels called directly.
OVER_CUDNN, CUDNN_FLEX = "ours:cudnn", "cudnn-flex"
SDPA = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
DOCUMENTS = (0, 11489, 12760, 12892, 16468, 16960, 17297, 20230,
             25172, 25934, 27048, 27931, 30180, 30826, 32768)  # fmt: skip
COMPLETIONS = 8
SEED = 1  # Of our dropout.
CHUNK = 2048  # Queries at a time, wherever a dense mask is formed.


@dataclass(frozen=True)
class Case:
    length: int
    contenders: tuple[str, ...]
    causal: bool = True
    batch: int = 1
    heads: int = 32
    kv_heads: int = 8
    d: int = 128
    dv: int | None = None  # By default `d`.
    spread: float = 3.0  # The standard deviation of the logits. A trained model's is about 3.
    dtype: torch.dtype = torch.bfloat16
    documents: tuple[int, ...] | None = None
    window: int | None = None  # The keys that a query sees, its own included.
    softcap: float | None = None
    real_keys: int | None = None  # The rest of each row is padding.
    prompt: int | None = None  # The rest of the sequence is `COMPLETIONS` that share it.
    first_keys: int | None = None  # They stay in sight beyond the window.
    block: int | None = None  # Each run of so many tokens sees itself both ways.
    dropout: float = 0.0
    deterministic: bool = False
    beside: str | None = None  # The case that this one's time is compared with.
    # The CUDA backend's least speed over FlashAttention-4's on an H200, forward and backward.
    targets: tuple[float | None, float | None] = (None, None)

    def inputs(self, device: str) -> list[Tensor]:
        """Random q, k, v and upstream gradient."""
        generator = torch.Generator(device).manual_seed(0)

        def normal(heads: int, size: int, deviation: float = 1.0) -> Tensor:
            shape = self.batch, self.length, heads, size
            x = torch.randn(shape, generator=generator, device=device)
            return x.mul_(deviation).to(self.dtype)

        dv, gain = self.dv or self.d, math.sqrt(self.spread)
        q, k = normal(self.heads, self.d, gain), normal(self.kv_heads, self.d, gain)
        return [q, k, normal(self.kv_heads, dv), normal(self.heads, dv)]

    def visibility(self, device: str) -> Callable[[Any, Any, Tensor, Tensor], Tensor]:
        """The mask as FlexAttention takes it: whether query `i` sees key `j`."""
        causal, window, real_keys, document = self.causal, self.window, self.real_keys, None
        if self.documents is not None:
            ends = torch.tensor(self.documents[1:], device=device)
            tokens = torch.arange(self.length, device=device)
            document = torch.bucketize(tokens, ends, right=True, out_int32=True)
        prompt, first_keys, block = self.prompt, self.first_keys, self.block
        completion = (self.length - (prompt or 0)) // COMPLETIONS

        def sees(batch: Any, head: Any, i: Tensor, j: Tensor) -> Tensor:
            seen = j <= i if causal else (j >= 0) & (i >= 0)
            if window is not None:
                near = j > i - window
                seen = seen & (near if first_keys is None else near | (j < first_keys))
            if prompt is not None:
                together = (i - prompt) // completion == (j - prompt) // completion
                seen = seen & ((j < prompt) | together)
            if block is not None:
                seen = seen | (i // block == j // block)
            if document is not None:
                seen = seen & (document[i] == document[j])
            return seen if real_keys is None else seen & (j < real_keys)

        return sees

    def mask_options(self) -> dict[str, Any]:
        """The same mask, but for padding, as `attention()` takes it."""
        window = None if self.window is None else (self.window - 1, 0)
        if self.prompt is not None:
            return {"mask": masks.tree(*shared_prompt(self.prompt, COMPLETIONS, self.length))}
        if self.first_keys is not None and window is not None:
            return {"mask": masks.causal() & (masks.window(*window) | masks.first(self.first_keys))}
        if self.block is not None:
            return {"mask": masks.causal() | masks.blocks(torch.arange(self.length) // self.block)}
        return {"causal": self.causal, "window": window, "cu_seqlens": self.documents}

    def forward_flops(self, device: str) -> int:
        sees, tokens = self.visibility(device), torch.arange(self.length, device=device)
        pairs = sum(int(sees(0, 0, i[:, None], tokens).sum()) for i in tokens.split(CHUNK))
        return 2 * pairs * self.batch * self.heads * (self.d + (self.dv or self.d))

    def last_group(self, x: Tensor) -> Tensor:
        """The last batch row's last K/V head, or the query heads that read it."""
        return x[-1, :, -(x.shape[2] // self.kv_heads) :]

    def exact(self, inputs: list[Tensor]) -> list[Tensor]:
        """The `last_group` of the output, dQ, dK and dV, by dense attention in float64."""
        q, k, v, dout = (self.last_group(x).detach().double().requires_grad_() for x in inputs)
        device = str(q.device)
        sees, tokens = self.visibility(device), torch.arange(self.length, device=device)
        outs = []
        for i in tokens.split(CHUNK):
            scores = torch.einsum("ihd,jd->hij", q[i] * self.d**-0.5, k[:, 0])
            if self.softcap is not None:
                scores = self.softcap * torch.tanh(scores / self.softcap)
            weights = scores.masked_fill(~sees(0, 0, i[:, None], tokens), -math.inf).softmax(-1)
            if self.dropout:
                weights = weights * self._kept(i, tokens) / (1 - self.dropout)
            out = torch.einsum("hij,jd->ihd", weights, v[:, 0])
            out.backward(dout[i].detach())
            outs.append(out.detach())
        return [torch.cat(outs), *(x.grad for x in (q, k, v) if x.grad is not None)]

    def _kept(self, queries: Tensor, keys: Tensor) -> Tensor:
        """The weights of the `last_group` that our dropout keeps."""
        heads = range(self.heads - self.heads // self.kv_heads, self.heads)
        words = dropout_words(keys.new_tensor(SEED), self.batch, heads, queries, keys)
        return dropout_keeps(*words, Settings(1.0, dropout=self.dropout))[-1]


def _documents(log_median: float, length: int = 32768) -> tuple[int, ...]:
    """The boundaries of documents that are `exp(normal(log_median, 1))` tokens long."""
    generator, boundaries = random.Random(0), [0]
    while boundaries[-1] < length:
        tokens = math.ceil(generator.lognormvariate(log_median, 1))
        boundaries.append(min(boundaries[-1] + tokens, length))
    return tuple(boundaries)


_FLASH4 = (*OURS, "flash4")
_DENSE = (*_FLASH4, "cudnn")
_ALL = (*_DENSE, "flash2", "flex")
_MASKED = (*_FLASH4, "flex")
_FLASH2 = (*OURS, "flash2")
_SHORT: dict[str, Any] = {"causal": False, "batch": 8, "kv_heads": 32, "d": 64}
CASES = {
    "8k-full": Case(8192, _ALL, causal=False),
    "8k-causal": Case(8192, _ALL),
    "8k-dropout": Case(8192, _FLASH2, dropout=0.1, beside="8k-causal"),
    "32k-full": Case(32768, _ALL, causal=False),
    "32k-causal": Case(32768, (*_ALL, CUDNN_FLEX)),
    **{f"32k-spread{x}": Case(32768, _FLASH4, spread=x) for x in (1, 4, 9)},
    "32k-deterministic": Case(32768, _FLASH4, deterministic=True, beside="32k-causal"),
    "32k-documents": Case(32768, _MASKED, documents=DOCUMENTS, beside="32k-causal"),
    "32k-short-documents": Case(32768, _FLASH4, documents=_documents(5.5)),
    "32k-short-documents-group1": Case(32768, _FLASH4, kv_heads=32, documents=_documents(5.5)),
    "32k-window": Case(32768, _MASKED, window=4096, beside="32k-causal"),
    "32k-window128-d64": Case(32768, _FLASH4, heads=64, d=64, window=128),
    "32k-window128-d64-group1": Case(32768, _FLASH4, kv_heads=32, d=64, window=128),
    "32k-prompt": Case(32768, (*OURS, "flex"), prompt=16384, beside="32k-causal"),
    "32k-first-keys": Case(32768, (*OURS, "flex"), window=4096, first_keys=4, beside="32k-window"),
    "32k-blocks": Case(32768, (*OURS, "flex"), block=256, beside="32k-causal"),
    "32k-softcap": Case(32768, _MASKED, softcap=50.0),
    "8k-half-padding": Case(8192, OURS, causal=False, real_keys=4096),
    "2k-causal-batch8": Case(2048, _DENSE, batch=8),
    **{
        f"16k-{mask}-group{heads // kv_heads}": Case(
            16384, _FLASH4, mask == "causal", heads=heads, kv_heads=kv_heads
        )
        for heads, kv_heads in ((32, 32), (24, 8), (40, 8), (28, 4))
        for mask in ("full", "causal")
    },
    "16k-causal-d64": Case(16384, _DENSE, d=64),
    "16k-causal-d192": Case(16384, _DENSE, heads=16, kv_heads=16, d=192, dv=128),
    "16k-causal-d256": Case(
        16384, (*_DENSE, "flash2"), heads=16, kv_heads=4, d=256, targets=(None, 1.43)
    ),
    **{
        f"16k-causal-d{d}": Case(16384, _FLASH4, kv_heads=32, d=d, targets=(1.10, 1.08))
        for d in (80, 96)
    },
    "4k-causal-group8": Case(4096, _FLASH4, heads=8, kv_heads=1, targets=(None, 1.08)),
    "8k-full-d64": Case(8192, _FLASH2, causal=False, d=64),
    "8k-causal-d64": Case(8192, _FLASH2, d=64),
    "32k-full-d64": Case(32768, _FLASH2, causal=False, d=64),
    "32k-causal-d64": Case(32768, _FLASH2, d=64),
    "1k-fp16": Case(1024, _DENSE, dtype=torch.float16, **_SHORT),
    "1k-fp32": Case(1024, ("triton", "efficient"), dtype=torch.float32, **_SHORT),
}


def contender(name: str, case: Case, device: str) -> Attend:
    if name == "flex":
        return _flex(case, device)
    if name == "flash4":
        return _flash4(case, device)
    if name == CUDNN_FLEX:
        return _cudnn_flex(case, device)
    if name in SDPA:
        is_grouped = case.heads != case.kv_heads
        return sdpa(
            SDPA[name], dropout_p=case.dropout, is_causal=case.causal, enable_gqa=is_grouped
        )
    key_mask = None
    if case.real_keys is not None:
        key_mask = (torch.arange(case.length, device=device) < case.real_keys).repeat(case.batch, 1)
    return functools.partial(
        attention,
        key_mask=key_mask,
        softcap=case.softcap,
        backend=name.removeprefix("ours:"),
        dropout=case.dropout,
        seed=SEED if case.dropout else None,
        deterministic=case.deterministic,
        **case.mask_options(),
    )


def sdpa(backend: SDPBackend, **options: Any) -> Attend:
    """PyTorch's `scaled_dot_product_attention` with these `options`, on that backend alone."""

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)

    return attend


def _flash4(case: Case, device: str) -> Attend:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    options: dict[str, Any] = {
        "causal": case.causal,
        "window_size": (None, None) if case.window is None else (case.window - 1, 0),
        "softcap": case.softcap or 0.0,
        "deterministic": case.deterministic,
    }
    if case.documents is None:
        return lambda *qkv: flash_attn_func(*qkv, **options)[0]
    bounds = torch.tensor(case.documents, dtype=torch.int32, device=device)
    longest = max(b - a for a, b in itertools.pairwise(case.documents))
    options.update(
        cu_seqlens_q=bounds, cu_seqlens_k=bounds, max_seqlen_q=longest, max_seqlen_k=longest
    )
    # Indexing would add a pass over each gradient, where these views add nothing.
    return lambda *qkv: flash_attn_varlen_func(*(x.squeeze(0) for x in qkv), **options)[0][None]


def _cudnn_flex(case: Case, device: str) -> Attend:
    """For a causal case: query `i` sees the keys `[0, i + 1)`."""
    from cudnn.flex_attention import create_mask_plan, flex_attn_func

    ends = torch.arange(1, case.length + 1, dtype=torch.int32, device=device)
    ends = ends.repeat(1, 1, case.batch)
    plan = create_mask_plan(ends, *case.inputs(device)[:3], build_backward=True)
    return functools.partial(flex_attn_func, mask_plan=plan)


def _flex(case: Case, device: str) -> Attend:
    torch.compiler.reset()  # Past its limit of recompilations, it would fall back on eager code.
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    options: dict[str, Any] = {"enable_gqa": True}
    if case.causal:
        options["block_mask"] = create_block_mask(
            case.visibility(device), None, None, case.length, case.length, device
        )
    if cap := case.softcap:
        options["score_mod"] = lambda score, *_: cap * torch.tanh(score / cap)
    return lambda *qkv: compiled(*(x.transpose(1, 2) for x in qkv), **options).transpose(1, 2)
