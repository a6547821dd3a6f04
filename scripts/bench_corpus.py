"""What reading, tokenizing and packing cost one rank, at one size and at ten times that.

It needs Linux, and no GPU. Each size has a new process. Time is CPU time, and memory is how far
the process's peak rises.
"""

import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
from transformers import AutoTokenizer

from ring_attention.local_ranks import LocalRanks
from ring_attention.text import Corpus
from support.host_memory import peak_resident_bytes, resident_bytes
from support.runner import Run, benchmark, count

WORDS = ["the", "ring", "passes", "keys", "between", "ranks", "while", "a", "kernel", "runs."]
_SLOW_IMPORTS = "ring_attention.text", "transformers.models.auto.tokenization_auto"
LINEAR = 15  # Ten times the input may take this many times as long, for caches and noise.


class ReadingCase(NamedTuple):
    suffix: str
    size: int
    content: Callable[[int], str]  # The file, at a size.


def _text(words: int) -> str:
    return " ".join(random.choices(WORDS, k=words))


def _chat(exchanges: int, words: int) -> str:
    turns = [{"from": who, "value": _text(words)} for who in ("human", "gpt") * exchanges]
    return json.dumps({"conversations": turns}) + "\n"


CASES = {
    "chats": ReadingCase("jsonl", 1000, lambda n: "".join(_chat(2, 60) for _ in range(n))),
    "one-chat": ReadingCase("jsonl", 500, lambda n: _chat(n, 20)),
    "short-texts": ReadingCase(
        "csv", 20_000, lambda n: "text\n" + "\n".join(_text(1 + i % 20) for i in range(n))
    ),
    "json-array": ReadingCase(
        "json", 1000, lambda n: json.dumps([{"text": _text(500)} for _ in range(n)])
    ),
    "book": ReadingCase("txt", 500_000, _text),
    "blanks": ReadingCase("txt", 2**17, lambda n: "a" + " " * n + "b"),
}


def measure(name: str, path: Path) -> dict[str, float]:
    """The figures of reading `path`, for a process that has done nothing else."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    before = resident_bytes()
    began = time.process_time()
    rows = Corpus(tokenizer, [path], 32768, too_long="split", note=lambda message: None)
    rows.batches(1, 1)
    peak = peak_resident_bytes()
    figures = {"documents": rows.counts.documents, "tokens": rows.counts.tokens}
    return figures | {"time_s": time.process_time() - began, "peak_MB": (peak - before) / 1e6}


@benchmark(__doc__, CASES, devices=["cpu"])
@click.option("--tokenizer", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@count("--shrink", default=1, help="Divide every size by this.")
def main(run: Run, name: str, shrink: int) -> None:
    def at_both_sizes(case_name: str) -> None:
        case, seconds = CASES[case_name], []
        for times in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                random.seed(0)
                path = Path(folder, f"data.{case.suffix}")
                path.write_text(case.content(times * case.size // shrink))
                with LocalRanks(preload=_SLOW_IMPORTS) as ranks:
                    (figures,) = ranks.run(1, measure, name, path, deadline=None)
                run.row(f"{times}x", file_MB=path.stat().st_size / 1e6, **figures)
            seconds.append(figures["time_s"])
        run.require("growth of the time", seconds[1] / seconds[0], at_most=LINEAR)

    run.each(at_both_sizes)


if __name__ == "__main__":
    main()
