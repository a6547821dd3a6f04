"""flash-attn's options, in every spelling that it takes, as a call to `attention()`."""

from typing import Any, NamedTuple

from torch import Tensor

from ring_attention.functional import attention
from ring_attention.ring import Ring, checked


class FlashOptions(NamedTuple):
    """The options that follow the tensors in flash-attn's functions, as the caller gave them."""

    dropout_p: Any
    softmax_scale: Any
    causal: Any
    window_size: Any
    alibi_slopes: Any
    deterministic: Any
    return_attn_probs: Any
    softcap: Any = 0.0

    def attend(self, q: Tensor, k: Tensor, v: Tensor, ring: Ring | None, **more: Any) -> Any:
        """The result for `(batch, tokens, heads, size)`. `more` goes to `attention()`."""
        with checked(ring):
            keywords = self._keywords()
        out, lse = attention(q, k, v, ring=ring, return_lse=True, **keywords, **more)
        return (out, lse, None) if self.return_attn_probs else out

    def attend_packed(self, q: Tensor, k: Tensor, v: Tensor, ring: Ring | None, **more: Any) -> Any:
        """The result for `(tokens, heads, size)`, whose documents are in `more` or the ring's."""
        with checked(ring):
            shapes = [tuple(getattr(x, "shape", ())) for x in (q, k, v)]
            if any(len(shape) != 3 for shape in shapes):
                raise ValueError(
                    f"q, k and v have shapes {shapes[0]}, {shapes[1]} and {shapes[2]}. "
                    "Pass (tokens, heads, head size)."
                )
            as_one_row = self._replace(alibi_slopes=self._shared_slopes(), return_attn_probs=True)
        out, lse, _ = as_one_row.attend(q[None], k[None], v[None], ring, **more)
        return (out.squeeze(0), lse.squeeze(0), None) if self.return_attn_probs else out.squeeze(0)

    def _keywords(self) -> dict[str, Any]:
        try:
            left, right = (_plain(side) for side in self.window_size)
            window = tuple(None if side is None or side < 0 else side for side in (left, right))
        except (TypeError, ValueError):
            raise TypeError(
                f"window_size is {self.window_size!r}. Pass two integers, with -1 for an open side."
            ) from None
        softcap = _plain(self.softcap)
        return {
            "scale": _plain(self.softmax_scale),
            "causal": self.causal,
            "window": window,
            "softcap": None if isinstance(softcap, (int, float)) and softcap <= 0 else softcap,
            "dropout": _plain(self.dropout_p),
            "alibi_slopes": self.alibi_slopes,
            "deterministic": self.deterministic,
        }

    def _shared_slopes(self) -> Any:
        slopes = self.alibi_slopes
        if not (isinstance(slopes, Tensor) and slopes.dim() == 2 and len(slopes) > 1):
            return slopes
        if slopes.stride(0) and not (slopes == slopes[0]).all():
            raise ValueError(
                f"alibi_slopes has {len(slopes)} rows that differ, but packed documents share "
                "their slopes. Pass (heads,)."
            )
        return slopes[0]


def _plain(value: Any) -> Any:
    """A tensor or NumPy value of one element as a Python number, unless it expects a gradient."""
    if value is None or type(value) in (int, float) or getattr(value, "requires_grad", False):
        return value
    is_single = hasattr(value, "item") and all(size == 1 for size in value.shape)
    return value.item() if is_single else value
