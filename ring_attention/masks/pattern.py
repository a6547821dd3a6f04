"""`Pattern`: a mask as users hold it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ring_attention.masks import display
from ring_attention.masks.handles import make_handle, resolve
from ring_attention.masks.mask import BoundMask, checked_length, make_mask
from ring_attention.masks.rules import Combination, Packed, Rule, Window, bind, combine, terms_of
from ring_attention.masks.trees import Tree
from ring_attention.torch_helpers import untraced


class Pattern:
    """Which keys each query sees. The functions of `ring_attention.masks` make one.

    `a & b` shows what both show, and `a | b` what either does. A pattern is immutable, compares by
    value and pickles. Where a method takes `n` queries and `m` keys, `n` defaults to the tokens
    that the pattern lists, and `m` to `n`.
    """

    def __init__(self, rule: Rule) -> None:
        self._rule, self._handle = rule, make_handle(rule)
        self._causal_default = _causal_default(rule)

    def __and__(self, other: "Pattern") -> "Pattern":
        if not isinstance(other, Pattern):
            return NotImplemented
        return build(combine, "&", self._rule, other._rule)

    def __or__(self, other: "Pattern") -> "Pattern":
        if not isinstance(other, Pattern):
            return NotImplemented
        return build(combine, "|", self._rule, other._rule)

    @property
    def position_ids(self) -> Tensor:
        """Each token's place on its path in the mask's `tree`: int64 `(n,)`, or `(batch, n)`."""
        tree = tree_in(self._rule)
        if tree is None:
            raise AttributeError(f"{self} has no position_ids. Only a mask with a tree() does.")
        return tree.position_ids(torch.arange(tree.length, device="cpu")).squeeze(0)

    def dense(self, n: int | None = None, m: int | None = None) -> Tensor:
        """Whether each query sees each key: bool `(n, m)`, or `(batch, n, m)` if rows differ."""
        return display.dense(*self._bound(n, m)).squeeze(0)

    def picture(self, n: int | None = None, m: int | None = None, *, row: int = 0) -> str:
        """Batch row `row` as a few lines of text, at any length.

        A character stands for a tile in which all pairs are visible (`#`), some (`+`) or none.
        """
        return display.picture(*self._bound(n, m), row)

    def count_bands(self, n: int | None = None, m: int | None = None) -> int:
        """How many launches a step may take."""
        mask, _ = self._bound(n, m)
        return mask.band_count

    def _bound(self, n: int | None, m: int | None) -> tuple[BoundMask, int]:
        """The mask at these lengths, and its number of keys."""
        if n is None:
            shapes = [leaf.shape for leaf in self._rule.leaves() if leaf.shape]
            if not shapes:
                raise TypeError(f"{self} suits any length. Pass the number of tokens.")
            _, n = shapes[0]
        n, m = checked_length("n", n), checked_length("m", n if m is None else m)
        return bind(self._rule, make_mask(n, m, False, (None, None), None, None)), m

    def __bool__(self) -> bool:
        raise TypeError(
            "A mask has no truth value. Combine masks with & and |, not `and` and `or`."
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._rule == other._rule

    def __hash__(self) -> int:
        return hash(self._rule)

    def __repr__(self) -> str:
        return repr(self._rule)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self._rule,)


@untraced
def build(make: Callable[..., Rule], *arguments: Any) -> Pattern:
    """The pattern of `make(*arguments)`. That reads tensors' values, so it cannot be traced."""
    return Pattern(make(*arguments))


def check_pattern(mask: Any) -> None:
    """Refuse anything else as the argument `mask`."""
    if not isinstance(mask, Pattern):
        raise TypeError(
            f"mask is a {type(mask).__name__}. Build one from ring_attention.masks, such as "
            "masks.causal() | masks.blocks(ids). Padding goes in key_mask."
        )


def causal_default(mask: Pattern) -> bool:
    """Whether a layer that is causal unless told otherwise should be so under `mask`."""
    if mask._causal_default is None:
        raise ValueError(
            "This mask lets some queries see ahead, and the layer, which is causal by default, "
            "would narrow it. Make the layer with causal=False to keep all of the mask, or with "
            "causal=True to narrow it."
        )
    return mask._causal_default


def _causal_default(rule: Rule) -> bool | None:
    """True unless `rule` says that queries see ahead. Then `None` if its intent is in doubt."""
    if rule.hides_future is not False:
        return True
    # Narrowed, `causal() | anything` would be `causal()`, which no one writes that way.
    unions = [terms_of(term, "|") for term in terms_of(rule, "&") if isinstance(term, Combination)]
    return False if any(Window(None, 0) in terms for terms in unions) else None


def call_rule(own: Rule | None, rings: Rule | None) -> Rule | None:
    """A call's `own` mask replaces its ring's, but never joins what that one keeps apart."""
    if own is None or rings is None:
        return own or rings
    restated = {type(leaf) for leaf in own.leaves()}
    for leaf in rings.leaves():
        if isinstance(leaf, (Packed, Tree)) and type(leaf) not in restated:
            if isinstance(leaf, Tree) or leaf not in terms_of(rings, "&"):
                raise ValueError(
                    f"The call's mask would replace the ring's, and drop its {leaf.name}(). Pass "
                    "mask & ring.mask, or make the Ring without that mask."
                )
            own = combine("&", own, leaf)
    return own


def check_distances(rule: Rule, reach: int | None, has_alibi: bool) -> None:
    """Refuse ALiBi, or a window in `rule` or of `reach`, that would count other branches too."""
    tree = tree_in(rule)
    if tree is None or not tree.has_branches:
        return
    reaches = [reach, *(leaf.left for leaf in rule.leaves() if isinstance(leaf, Window))]
    if has_alibi or any(x is not None and x < tree.length - 1 for x in reaches):
        raise ValueError(
            f"{'ALiBi' if has_alibi else 'A window'} counts tokens in the whole sequence, and "
            "under a tree would count those of other branches. Give each branch its own copy of "
            "what it continues, as a document of cu_seqlens."
        )


def tree_in(rule: Rule) -> Tree | None:
    """The tree that `rule` has among its parts, if any."""
    trees = {leaf for leaf in rule.leaves() if isinstance(leaf, Tree)}
    if len(trees) > 1:
        raise ValueError(f"{rule} has {len(trees)} trees. Use one, to give tokens their positions.")
    return trees.pop() if trees else None


def rule_of(handle: Tensor) -> Rule:
    """The rule of the pattern that has this `handle`."""
    rule: Rule = resolve(handle)
    return rule
