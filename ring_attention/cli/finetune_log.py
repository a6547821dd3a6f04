"""What a fine-tuning run shows: its rows, its progress, and its logs for TensorBoard."""

from collections.abc import Iterator
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ring_attention.cli.loop import StepReport
from ring_attention.launch import World
from ring_attention.text import Corpus
from ring_attention.text.corpus import IGNORE


def summary(rows: Corpus, seq_len: int) -> str:
    counts = rows.counts
    return (
        f"{counts.documents:,} documents, {counts.tokens:,} tokens, {counts.labels:,} labels. The "
        f"longest has {counts.longest:,} tokens, and "
        f"{1 - counts.tokens / (len(rows) * seq_len):.1%} of the rows is padding."
    )


def marked_rows(rows: Corpus, count: int, tokenizer: Any) -> Iterator[str]:
    """The first `count` rows as lines. `repr` keeps users' text from acting on a terminal."""
    for index in range(min(count, len(rows))):
        yield f"Row {index + 1} of {len(rows):,}"
        row, shown = rows[index], 0
        starts = (row["position_ids"] == 0).nonzero().flatten()[1:]
        ids, labels = (row[name].tensor_split(starts) for name in ("input_ids", "labels"))
        for number in range(rows.documents_in(index)):
            yield f"  Document {number + 1}"
            tokens = zip(ids[number].tolist(), labels[number].tolist(), strict=True)
            for is_learnt, run in groupby(tokens, key=lambda token: token[1] != IGNORE):
                text = tokenizer.decode([token for token, _ in run])
                yield f"    {'LEARNT ' if is_learnt else 'context'} {text!r}"
            shown += len(ids[number])
        yield f"  {len(row['input_ids']) - shown:,} tokens of padding"


def check_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise ValueError("--tensorboard needs that package. Run: pip install tensorboard")


class Log:
    """A progress bar on rank 0 and, if there is a `folder`, event files in it."""

    def __init__(self, world: World, done: int, steps: int, folder: Path | None) -> None:
        self._world, self._writer = world, None
        with world.together():
            if folder and world.rank == 0:
                from torch.utils.tensorboard import SummaryWriter

                try:  # Steps that were logged after the checkpoint are taken again, and hidden.
                    self._writer = SummaryWriter(folder, purge_step=done + 1 if done else 0)
                except OSError as error:
                    raise ValueError(f"'{folder}' cannot hold the logs: {error}") from None
        self._bar = tqdm(initial=done, total=steps, disable=world.rank > 0)

    def step(self, report: StepReport, tokens: int) -> None:
        """`tokens` is the size of a step's rows."""
        self._bar.set_postfix(loss=f"{report.loss:.4f}")
        self._bar.update()
        scalars = {
            "train/loss": report.loss,
            "train/learning_rate": report.lr,
            "train/gradient_norm": report.norm,
            "train/tokens_per_second": tokens / report.seconds,
            "train/peak_gib": report.peak_bytes / 2**30,
        }
        self._write(report.step, scalars)

    def held_out(self, step: int, loss: float) -> None:
        with tqdm.external_write_mode():
            self._world.say(f"Held-out loss after step {step}: {loss:.4f}")
        self._write(step, {"held_out/loss": loss})

    def close(self) -> None:
        self._bar.close()
        if self._writer:
            self._writer.close()

    def _write(self, step: int, scalars: dict[str, float]) -> None:
        if self._writer:
            for tag, value in scalars.items():
                self._writer.add_scalar(tag, value, step)
