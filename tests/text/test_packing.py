"""Every token is in one row and every row in one step, with little padding and equal work."""

import json
import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("transformers")

from ring_attention.text import Corpus
from ring_attention.text.dealing import EMPTY, deal, epoch_steps
from ring_attention.text.documents import Span
from ring_attention.text.packing import pack
from tiny_models import make_tokenizer


def _packed(lengths, seq_len, seed=0):
    return pack(map(Span, range(len(lengths)), lengths), seq_len, seed)


def _corpus(folder, lengths, seq_len, **options):
    """Texts of so many tokens, of which the last is the end token."""
    draw = random.Random(0)
    texts = [[draw.randrange(2, 50) for _ in range(n - 1)] for n in lengths]
    lines = (json.dumps({"text": " ".join(map(str, text))}) for text in texts)
    (folder / "a.jsonl").write_text("\n".join(lines))
    return Corpus(make_tokenizer(), [folder], seq_len, note=print, **options), texts


@given(st.lists(st.integers(1, 100), max_size=60), st.integers(0, 9))
def test_each_document_is_whole_in_one_row(lengths, seed):
    rows = list(_packed(lengths, 100, seed))
    assert sorted(span for row in rows for span in row) == list(enumerate(lengths))
    sizes = sorted(sum(span.length for span in row) for row in rows)
    assert all(size <= 100 for size in sizes)
    assert len(sizes) < 2 or sizes[0] + sizes[1] > 100  # No two rows would have fitted in one.


@pytest.mark.parametrize("short", [100, 150, 200])
def test_a_few_long_documents_leave_little_padding(short):
    """One in a hundred is a hundred times as long as the rest, which vary by half."""
    draw = random.Random(0)
    lengths = [draw.randint(short // 2, short * 3 // 2) for _ in range(20_000)]
    lengths[::100] = [100 * n for n in lengths[::100]]
    padding = 1 - sum(lengths) / (len(_packed(lengths, 32768)) * 32768)
    print(f"{padding:.2%}")
    assert padding <= 0.02


def test_short_documents_are_mixed():
    rows = _packed([10] * 500 + [20] * 500, 1000)
    assert all(len({span.length for span in row}) == 2 for row in rows)


@pytest.mark.parametrize(("rings", "passes"), [(1, 1), (2, 2), (4, 1)])
def test_an_epoch_learns_every_token_once(tmp_path, rings, passes):
    rows, texts = _corpus(tmp_path, [50, 80, 80, 7, 100, 101, 433, 2], 100, too_long="split")
    expected = Counter(pair for text in texts for pair in zip(text, [*text[1:], 1], strict=True))
    assert (rows.counts.documents, rows.counts.labels) == (8, expected.total())
    steps = rows.steps_per_epoch(4)
    assert len(rows) % 4  # So one step is left short.
    for epoch in range(2):
        found = Counter()
        for step in range(epoch * steps + 1, (epoch + 1) * steps + 1):
            for ring in range(rings):
                for batch in rows.batches(step, 4, ring, rings, passes):
                    assert batch["input_ids"].shape == (4 // rings // passes, 100)
                    before, labels = batch["input_ids"][:, :-1], batch["labels"][:, 1:]
                    pairs = torch.stack([before, labels], -1)[labels != -100]
                    found.update(map(tuple, pairs.tolist()))
        assert found == expected


def test_padding_costs_little_attention(tmp_path):
    rows, _ = _corpus(tmp_path, [1000], 8192)
    assert rows[0]["position_ids"][1000:].max() == 127


def test_the_seed_decides_the_rows_and_their_order(tmp_path):
    def ids(seed):
        rows, _ = _corpus(tmp_path, [5, 9] * 100, 100, seed=seed)
        return [rows.batches(step, 2)[0]["input_ids"].tolist() for step in (1, 2)]

    assert ids(1) == ids(1) != ids(2)


def test_rows_and_steps_are_a_stored_format(tmp_path):
    """A change here needs another `Corpus.packing`, with this one kept for its checkpoints."""
    rows, _ = _corpus(tmp_path, [5, 9, 60, 31] * 10 + [250], 100, too_long="split")
    firsts = [rows.batches(step, 2)[0]["input_ids"][:, 0].tolist() for step in (1, 2, 9)]
    assert (Corpus.packing, rows.digest, firsts) == (
        2,
        "fa8fcd53f9d7",
        [[34, 25], [26, 46], [27, 34]],
    )


@pytest.mark.parametrize(("batch_size", "passes"), [(8, 1), (32, 1), (32, 4)])
def test_the_rings_of_a_step_have_equal_work(batch_size, passes):
    draw = random.Random(0)
    lengths = [min(32768, int(draw.lognormvariate(7, 1.5)) + 2) for _ in range(30_000)]
    work = _packed(lengths, 32768).work
    slowest = 0
    for step in epoch_steps(work, batch_size, seed=0).tolist():
        for shares in zip(*deal(step, work, 8, passes), strict=True):
            slowest += max(sum(work[row] for row in rows if row != EMPTY) for rows in shares)
    assert 8 * slowest < 1.05 * sum(work)
