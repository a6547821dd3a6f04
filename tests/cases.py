"""Every option of `attention()`, alone and combined, for any backend, layout and length."""

from itertools import pairwise

import torch

from oracle import draw, mask_of


def _holes(batch, m):
    return torch.rand(batch, m, generator=torch.Generator().manual_seed(2)) > 0.3


def _padding(batch, m):
    """Left padding, right padding and nothing but padding, in turn."""
    index = torch.arange(m)
    rows = [index >= m * 5 // 8, index < m * 3 // 8, index < 0]
    return torch.stack([rows[b % 3] for b in range(batch)])


def _cuts(length, *fractions):
    return [0, *(int(length * fraction) for fraction in fractions), length]


def _lengths(length, *fractions):
    return [stop - start for start, stop in pairwise(_cuts(length, *fractions))]


def _images(n):
    """Runs of text, and of two images that touch."""
    runs = zip((-1, 0, 1, -1, 0), _lengths(n, 0.1, 0.3, 0.45, 0.8), strict=True)
    return [each for each, length in runs for _ in range(length)]


def _forests(n):
    """Two prompts with two completions each; and a tree of depth three."""
    lengths = [_lengths(n, 0.3, 0.4, 0.55, 0.7, 0.9), _lengths(n, 0.1, 0.35, 0.5, 0.6, 0.8)]
    return ["tree", lengths, [[-1, 0, 0, -1, 3, 3], [-1, 0, 1, 1, 0, 0]]]


def _first_keys(n):
    return ["&", ["causal"], ["|", ["window", n // 4, 0], ["first", 3]]]


# Each gives, for a length, the shapes that differ from the default and the options.
CASES = {
    "full": lambda n: ({}, {}),
    "causal": lambda n: ({}, {"causal": True}),
    "window": lambda n: ({}, {"window": (n // 5, n // 9)}),
    "negative window": lambda n: ({}, {"window": (n // 2, -(n // 4))}),
    "holes": lambda n: ({}, {"causal": True, "key_mask": _holes(2, n)}),
    "padding": lambda n: ({"batch": 3}, {"causal": True, "key_mask": _padding(3, n).long()}),
    "documents": lambda n: ({}, {"causal": True, "cu_seqlens": _cuts(n, 0.08, 0.5, 0.5, 0.52)}),
    "documents by row": lambda n: ({}, {"cu_seqlens": [_cuts(n, 0.3), _cuts(n, 0.1, 0.6, 0.9)]}),
    "softcap": lambda n: ({}, {"causal": True, "softcap": 2, "scale": 0.4}),
    "sinks": lambda n: ({}, {"window": (n // 3, -1), "sinks": torch.linspace(-1, 3, 4)}),
    "negative scale": lambda n: ({}, {"causal": True, "scale": -0.2}),
    "one kv head": lambda n: ({"kv_heads": 1}, {"causal": True}),
    "fewer keys": lambda n: ({"m": n // 2 + 1}, {"causal": True}),
    "more keys": lambda n: ({"m": 2 * n + 3, "kv_heads": 4}, {"causal": True}),
    "everything": lambda n: (
        {"m": n + 11},
        {
            "causal": True,
            "window": (n // 3, None),
            "key_mask": _holes(2, n + 11),
            "cu_seqlens": _cuts(n, 0.2, 0.3, 0.3),
            "kv_cu_seqlens": _cuts(n + 11, 0.1, 0.1, 0.25),
            "softcap": 5.0,
            "sinks": torch.linspace(2, -2, 4),
        },
    ),
}
# Each of these takes several launches at a step.
MASK_CASES = {
    "shared prompt": lambda n: (
        {},
        {"mask": mask_of(["tree", _lengths(n, 0.5, 0.6, 0.8), [-1, 0, 0, 0]])},
    ),
    "forests with images": lambda n: (
        {"batch": 2},
        {"mask": mask_of(["|", _forests(n), ["blocks", _images(n)]]), "key_mask": _holes(2, n)},
    ),
    "first keys": lambda n: (
        {"m": n + 5},
        {"mask": mask_of(_first_keys(n)), "softcap": 5.0, "sinks": torch.linspace(2, -2, 4)},
    ),
}
# The CUDA backend has neither dropout nor ALiBi.
MODIFIED_CASES = {
    "dropout": lambda n: ({}, {"causal": True, "dropout": 0.3, "seed": 5}),
    "alibi": lambda n: ({"m": n + 9}, {"window": (n // 2, 7), "alibi_slopes": _slopes(n, 1)[0]}),
    "modified forests": lambda n: _modified("forests with images", n),
    "modified everything": lambda n: _modified("everything", n),
}


def _slopes(n, rows):
    return torch.linspace(0.5, 8, 4 * rows).view(rows, 4) / n


def _modified(name, n):
    shapes, options = (CASES | MASK_CASES)[name](n)
    return shapes, {**options, "dropout": 0.2, "seed": -7, "alibi_slopes": _slopes(n, 2)}


def make_case(name, n, *, device="cpu", dtype=torch.float32, **shapes):
    """q, k, v and the options of the case called `name`, with four heads on two."""
    own_shapes, options = (CASES | MASK_CASES | MODIFIED_CASES)[name](n)
    tensors = draw(n=n, **{"kv_heads": 2, **shapes, **own_shapes}, device=device, dtype=dtype)
    if "sinks" in options:
        options["sinks"] = options["sinks"].to(torch.promote_types(dtype, torch.float32))
    return tensors, {key: x.to(device) if torch.is_tensor(x) else x for key, x in options.items()}
