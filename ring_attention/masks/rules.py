"""What a user's mask says, and how that becomes bands once the sequence's lengths are known."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ring_attention.masks.algebra import intersect, unite
from ring_attention.masks.boundaries import Documents, Numbers
from ring_attention.masks.mask import BoundMask, WindowMask
from ring_attention.masks.table import BandTable, tabulate, tabulate_by_token

_SHOWN_DIGITS = 16  # Of the digest that stands for a rule's numbers.
MAX_DEPTH = 100  # Of `&` within `|` within `&`. Python could not recurse through many more.


class Rule(ABC):
    """A mask that has no lengths yet. Its `repr` tells it from any other, in every process."""

    name: str  # Of its constructor.
    shape: tuple[int, int] | None = None  # The batch rows and the queries that it lists, if any.
    lists_keys = True  # Whether those queries are the keys too.
    depth = 0  # How many operators enclose its innermost part.
    hides_future: bool | None = None  # Whether no query sees ahead, or `None` if it does not say.

    @abstractmethod
    def table(self, keywords: WindowMask) -> BandTable:
        """Its bands. Outside those of `keywords`, they may show or hide any key."""

    @abstractmethod
    def _arguments(self) -> str: ...

    def leaves(self) -> Iterator["Rule"]:
        yield self

    @cached_property
    def _text(self) -> str:
        return f"{self.name}({self._arguments()})"

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and self._text == other._text


class Listed(Rule):
    """A rule with numbers for the tokens of one sequence."""

    def __init__(self, rows: int, length: int, *numbers: Numbers | Documents) -> None:
        self.shape, self.length = (rows, length), length
        digests = "".join(each.digest for each in numbers)
        self._digest = hashlib.sha256(digests.encode()).hexdigest()[:_SHOWN_DIGITS]
        self._rows = rows

    def _arguments(self) -> str:
        return f"<{self._rows} x {self.length} tokens, {self._digest}>"


@dataclass(eq=False, repr=False)
class Window(Rule):
    left: int | None
    right: int | None
    name = "window"

    def __post_init__(self) -> None:
        self.hides_future = None if self.right is None else self.right <= 0

    def table(self, keywords: WindowMask) -> BandTable:
        return keywords.narrowed(self.left, self.right).table()

    def _arguments(self) -> str:
        return f"{self.left}, {self.right}"

    @cached_property
    def _text(self) -> str:
        return "causal()" if (self.left, self.right) == (None, 0) else super()._text


@dataclass(eq=False, repr=False)
class First(Rule):
    count: int
    name = "first"

    def table(self, keywords: WindowMask) -> BandTable:
        keys = ((0, min(self.count, keywords.kv_length)),)
        return WindowMask(((0, keywords.length),), keys, None, None).table()

    def _arguments(self) -> str:
        return str(self.count)


class Packed(Listed):
    name = "documents"

    def __init__(self, documents: Documents) -> None:
        super().__init__(len(documents), documents[0][-1], documents)
        self.documents = documents

    def table(self, keywords: WindowMask) -> BandTable:
        return WindowMask(self.documents, self.documents, None, None).table()


def intervals_rule(name: str, bounds: Tensor, lists_keys: bool) -> Rule:
    """The rule of `bounds`, `(rows, 2, queries)`, which never fall and start by their ends."""
    # Between the queries at which a step changes, the bounds stand still or move by one.
    steps = bounds.diff(prepend=bounds[:, :, :1] - 2)
    bends = ((steps > 1) | (steps != steps.roll(1, 2))).any(1)
    most = int(bends.sum(1).max())
    rule: Rule
    if 2 * most > bounds.shape[2]:
        rule = IntervalsByToken(bounds)
    else:
        knots = (~bends).byte().argsort(dim=1, stable=True)[:, :most].sort().values
        at = knots[:, None].expand(-1, 2, -1)
        rule = Intervals(
            bounds.shape[2], knots, 2 * bounds.gather(2, at) + (steps.gather(2, at) == 1)
        )
    rule.name, rule.lists_keys = name, lists_keys
    if not lists_keys:  # The user chose the ends.
        start, end = bounds.unbind(1)
        ahead = (end > start) & (end > torch.arange(1, bounds.shape[2] + 1, device="cpu"))
        rule.hides_future = not ahead.any()
    return rule


class IntervalsByToken(Listed):
    """Intervals that bend at most queries, so that pieces would only cost time and memory."""

    def __init__(self, bounds: Tensor) -> None:
        self._bounds = Numbers.of(bounds)
        super().__init__(len(bounds), bounds.shape[2], self._bounds)

    def table(self, keywords: WindowMask) -> BandTable:
        """It shows no key outside the band of `keywords`, and so needs no intersection with it."""
        first, stop = keywords.intervals(torch.arange(self.length, device="cpu")).split(1, dim=1)
        return tabulate_by_token(self._bounds.tensor.clamp(first, stop))


class Intervals(Listed):
    """Intervals by the `codes` of their pieces, which begin at `knots`."""

    def __init__(self, length: int, knots: Tensor, codes: Tensor) -> None:
        self._knots, self._codes = Numbers.of(knots), Numbers.of(codes)
        super().__init__(len(knots), length, self._knots, self._codes)

    def table(self, keywords: WindowMask) -> BandTable:
        knots, codes = self._knots.tensor, self._codes.tensor

        def intervals(positions: Tensor) -> Tensor:
            piece = torch.searchsorted(knots, positions, right=True) - 1
            found = codes.gather(2, piece[:, None].expand(-1, 2, -1))
            return ((found >> 1) + (found & 1) * (positions - knots.gather(1, piece))[:, None])[
                None
            ]

        return tabulate(self.length, knots, intervals)


class Combination(Rule):
    """`parts` joined by `&` or by `|`. Their order and their repeats make no difference."""

    def __init__(self, symbol: str, parts: Iterable[Rule]) -> None:
        self.name = symbol
        flat = {inner for part in parts for inner in terms_of(part, symbol)}
        self.parts = sorted(flat, key=repr)
        self.depth = 1 + max(part.depth for part in self.parts)
        said = [part.hides_future for part in self.parts]
        if any(x is not None for x in said):
            self.hides_future = any(said) if symbol == "&" else all(said)

    def table(self, keywords: WindowMask) -> BandTable:
        tables = (part.table(keywords) for part in self.parts)
        return functools.reduce(intersect if self.name == "&" else unite, tables)

    def leaves(self) -> Iterator[Rule]:
        for part in self.parts:
            yield from part.leaves()

    def _arguments(self) -> str:
        texts = (f"({x})" if isinstance(x, Combination) else repr(x) for x in self.parts)
        return f" {self.name} ".join(texts)

    @cached_property
    def _text(self) -> str:
        return self._arguments()


def terms_of(rule: Rule, symbol: str) -> list[Rule]:
    """The rules that `symbol` joins in `rule`, which may be just one."""
    return rule.parts if isinstance(rule, Combination) and rule.name == symbol else [rule]


def has_window(rule: Rule) -> bool:
    """Whether some part of `rule` limits how far back a query sees."""
    return any(isinstance(leaf, Window) and leaf.left is not None for leaf in rule.leaves())


def combine(symbol: str, a: Rule, b: Rule) -> Rule:
    """`a & b` or `a | b`."""
    combined = Combination(symbol, [a, b])
    if combined.depth > MAX_DEPTH:
        raise ValueError(
            f"This mask nests & and | more than {MAX_DEPTH} deep. Join its parts side by side, as "
            "in a | b | c, or list each query's keys with masks.intervals()."
        )
    listed = [(leaf.name, *leaf.shape) for leaf in combined.leaves() if leaf.shape]
    if len({rows for _, rows, _ in listed} - {1}) > 1 or len({n for _, _, n in listed}) > 1:
        sizes = " and ".join(f"{name}() {rows} x {n}" for name, rows, n in listed)
        raise ValueError(
            f"These masks cover different batch rows x tokens: {sizes}. Give all of them the same "
            "tokens, and one row or the same rows."
        )
    return combined if len(combined.parts) > 1 else combined.parts[0]


def bind(rule: Rule | None, keywords: WindowMask) -> BoundMask:
    """What both `rule` and the `keywords` of a call show.

    Whatever those keywords could have said becomes part of them, and needs no table.
    """
    return keywords if rule is None else _bind(rule, keywords)


def packing_of(rule: Rule | None, keywords: WindowMask) -> WindowMask:
    """The mask that shows each query all of its document, as `keywords` or `rule` give those."""
    keywords = keywords._replace(left=None, right=None)
    for term in [] if rule is None else terms_of(rule, "&"):
        if isinstance(term, Packed) and _takes_documents(keywords, term.documents):
            keywords = keywords._replace(documents=term.documents, kv_documents=term.documents)
    return keywords


@functools.lru_cache(maxsize=8)  # A `Ring` and the kinds of calls on it ask for the same few.
def _bind(rule: Rule, keywords: WindowMask) -> BoundMask:
    for leaf in rule.leaves():
        _check_fit(leaf, keywords)
    others = []
    for term in terms_of(rule, "&"):
        if isinstance(term, Window):
            keywords = keywords.narrowed(term.left, term.right)
        elif isinstance(term, Packed) and _takes_documents(keywords, term.documents):
            keywords = keywords._replace(documents=term.documents, kv_documents=term.documents)
        else:
            others.append(term)
    if not (others and keywords.length and keywords.kv_length):
        return keywords
    if len(others) == 1 and isinstance(others[0], IntervalsByToken):
        return others[0].table(keywords)
    return functools.reduce(intersect, (x.table(keywords) for x in others), keywords.table())


def _takes_documents(keywords: WindowMask, documents: Documents) -> bool:
    unpacked = len(keywords.documents[0]) == 2
    return unpacked or keywords.documents == keywords.kv_documents == documents


def _check_fit(leaf: Rule, keywords: WindowMask) -> None:
    if leaf.shape is None:
        return
    (rows, length), n, m = leaf.shape, keywords.length, keywords.kv_length
    if length != n or (leaf.lists_keys and length != m):
        raise ValueError(
            f"masks.{leaf.name}() covers {length} tokens, but the whole sequence has {n} queries "
            f"and {m} keys. Build the mask for the whole sequence, not for a shard."
        )
    if rows != 1 and keywords.rows not in (1, rows):
        raise ValueError(
            f"masks.{leaf.name}() has {rows} rows, and cu_seqlens has {keywords.rows}. "
            "Give each one row, or one for each batch row."
        )
