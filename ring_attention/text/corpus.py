"""`Corpus`: users' files as rows of tokens, and those as the batches of a run."""

import hashlib
import random
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ring_attention.text.dealing import EMPTY, deal, epoch_steps, shuffled
from ring_attention.text.files import Note
from ring_attention.text.packing import TOO_LONG, Rows, fitted, pack
from ring_attention.text.reader import Reader

Batch = dict[str, Tensor]

IGNORE = -100
_PADDING_DOCUMENT = 128  # Padding attends within documents of this length, which costs little.


class Counts(NamedTuple):
    documents: int  # Those that were read, before any was split or skipped for its length.
    tokens: int  # Those in the rows, without the padding.
    labels: int
    longest: int  # The most tokens that attend to each other.
    highest_id: int


class Corpus:
    """The documents in `paths`, each whole in one of the padded rows of `seq_len` tokens.

    A text file is one document, and so is each record of a JSON file, a table or a data set. They
    are tokenized once, into a temporary file.

    Args:
        column: A record's field with its text or its messages. By default, the names of its
            fields give its format.
        raw: Read every file as `read_texts` does, even one of records.
        skip_bad: Leave out bad or empty records, and files in folders that cannot be read.
        too_long: What a document longer than a row does: `"stop"` raises, `"split"` learns it in
            parts, `"cut"` learns its first part, and `"skip"` leaves it out.
        seed: Decides which documents share a row, and the order of the rows.
        note: Is told of what was skipped, split or cut.

    Raises:
        ValueError: Something would not be learnt, and no argument allows that.
    """

    packing = 2  # A checkpoint holds this, to be resumed on the rows that it was started with.
    _reader = Reader

    def __init__(
        self,
        tokenizer: Any,
        paths: Iterable[str | Path],
        seq_len: int,
        *,
        column: str | None = None,
        raw: bool = False,
        skip_bad: bool = False,
        too_long: str = "stop",
        seed: int = 0,
        note: Note = warnings.warn,
    ) -> None:
        if too_long not in TOO_LONG or seq_len < 2:
            raise ValueError(
                f"too_long is {too_long!r} and seq_len is {seq_len}. Pass one of {TOO_LONG}, and "
                "at least 2."
            )
        self._seq_len, self._seed, self._padding = seq_len, seed, tokenizer.eos_token_id or 0
        self._epochs: dict[tuple[int, int], Tensor] = {}
        longest = seq_len if too_long == "stop" else None
        try:
            self._documents = self._reader(
                tokenizer, longest=longest, column=column, raw=raw, skip_bad=skip_bad, note=note
            ).read(paths)
            self._rows = self._pack(too_long, note)
            self.digest, self.counts = self._survey()
        except OSError as error:
            raise ValueError(
                f"The tokens cannot be kept among the temporary files: {error.strerror}. "
                "Set TMPDIR to a folder with room for them."
            ) from None
        if not self.counts.labels:
            raise ValueError("No row holds a token to learn. Raise --seq-len.")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Batch:
        """A row's `input_ids`, its `position_ids`, which mark its documents, and its `labels`."""
        return self._row(range(len(self))[index])

    def batch(self, places: Iterable[int]) -> Batch:
        """The rows at `places` in an endless order, which is shuffled anew for each epoch."""
        return self._stacked(self._in_endless_order(places))

    def batches(
        self,
        step: int,
        batch_size: int,
        ring: int = 0,
        rings: int = 1,
        passes: int = 1,
        *,
        mask_padding: bool = False,
    ) -> list[Batch]:
        """The share of `ring` in the `batch_size` rows of `step`, which counts from 1, by pass.

        Each row is in one step of an epoch. Rows of padding fill the step that is left short.
        `mask_padding` adds an `attention_mask`, which is 0 on the padding.
        """
        if batch_size % (rings * passes):
            raise ValueError(f"batch_size is {batch_size}. Pass a multiple of {rings * passes}.")
        dealt = deal(self._rows_of(step, batch_size), self._rows.work, rings, passes)
        return [self._stacked(rows, mask_padding) for rows in dealt[ring]]

    def documents_in(self, index: int) -> int:
        """How many of a row's documents come before its padding."""
        return len(self._rows[index])

    def documents_shared_with(self, other: "Corpus") -> int:
        """How many of these documents `other` has too."""
        return self._documents.count_in(other._documents)

    def steps_per_epoch(self, batch_size: int) -> int:
        return -(-len(self) // batch_size)

    def _pack(self, too_long: str, note: Note) -> Rows:
        if lengths := [x.length for x in self._documents if x.length > self._seq_len]:
            done, lost = {
                "split": ("Split", 0),
                "cut": ("Cut", sum(lengths) - len(lengths) * self._seq_len),
                "skip": ("Skipped", sum(lengths)),
            }[too_long]
            note(
                f"{done} {len(lengths):,} of the documents, which have up to {max(lengths):,} "
                f"tokens." + (f" That leaves {lost:,} tokens out." if lost else "")
            )
        return pack(fitted(self._documents, self._seq_len, too_long), self._seq_len, self._seed)

    def _rows_of(self, step: int, batch_size: int) -> list[int]:
        epoch, place = divmod(step - 1, self.steps_per_epoch(batch_size))
        if (key := (epoch, batch_size)) not in self._epochs:
            seed = random.Random(f"{self._seed} {epoch}").getrandbits(63)
            self._epochs = {key: epoch_steps(self._rows.work, batch_size, seed)}
        return self._epochs[key][place].tolist()

    def _in_endless_order(self, places: Iterable[int]) -> list[int]:
        epochs_and_places = (divmod(place, len(self)) for place in places)
        return [int(shuffled(len(self), self._seed + epoch)[i]) for epoch, i in epochs_and_places]

    def _padding_positions(self, count: int) -> Tensor:
        return torch.arange(count, device="cpu") % min(_PADDING_DOCUMENT, self._rows.longest)

    def _row(self, index: int, mask_padding: bool = False) -> Batch:
        spans = [] if index == EMPTY else self._rows[index]
        ids, labelled = self._documents.read(spans)
        lengths = torch.tensor([span.length for span in spans], dtype=torch.int64, device="cpu")
        starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        positions, padding = torch.arange(len(ids), device="cpu") - starts, self._seq_len - len(ids)
        labels = ids.where(labelled & (positions > 0), IGNORE)
        mask = {"attention_mask": F.pad(torch.ones_like(ids), (0, padding))} if mask_padding else {}
        return mask | {
            "input_ids": F.pad(ids, (0, padding), value=self._padding),
            "position_ids": torch.cat([positions, self._padding_positions(padding)]),
            "labels": F.pad(labels, (0, padding), value=IGNORE),
        }

    def _stacked(self, indices: list[int], mask_padding: bool = False) -> Batch:
        rows = [self._row(index, mask_padding) for index in indices]
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    def _survey(self) -> tuple[str, Counts]:
        """The rows' hash, which checkpoints hold and so must never change, and their counts."""
        digest, tokens, labels, highest = hashlib.sha256(), 0, 0, 0
        for index in range(len(self)):
            row = self._row(index)
            digest.update(row["input_ids"].numpy().data)
            digest.update(row["position_ids"].numpy().data)
            if not torch.equal(row["labels"] == IGNORE, row["position_ids"] == 0):
                digest.update(row["labels"].numpy().data)
            tokens += sum(span.length for span in self._rows[index])
            labels += int((row["labels"] != IGNORE).sum())
            highest = max(highest, int(row["input_ids"].max()))
        counts = Counts(len(self._documents), tokens, labels, self._rows.longest, highest)
        return digest.hexdigest()[:12], counts
