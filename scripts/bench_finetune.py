"""Steps of `ring-attention finetune` itself on one GPU, beside what `plan --model` predicts.

Each case runs the command on one document a row, with random weights, and holds the predicted peak
to within 10% of the measured one. With --against, another checkout then runs the last case too.

\b
llama   Four layers and the tied head of Llama-3.2-1B.
qwen3   Six layers and the head of Qwen3-8B.
"""

import gc
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click
import tokenizers
import torch
from transformers import AutoConfig, PreTrainedTokenizerFast

from ring_attention.cli.fit.advice import Adviser
from ring_attention.cli.fit.job import GIB, Job
from ring_attention.planning.machine import Machine
from support import finetune_probe
from support.finetune_probe import Steps
from support.model_steps import GRADIENT_LIMIT, LLAMA_1B, QWEN3_8B, TINY, distance
from support.runner import Run, benchmark, switch

MOST_PEAK_ERROR, LEAST_SPEED_UP = 0.1, 1.2
SCRIPT = Path("scripts", "finetune.py")
SHAPES = {
    "llama": LLAMA_1B._replace(num_hidden_layers=4),
    "qwen3": QWEN3_8B._replace(num_hidden_layers=6),
}
WORDS = 60


class Case(NamedTuple):
    model: str
    tokens: int
    save_memory: bool = False
    steps: int = 1  # Those that are measured, after one that compiles and makes AdamW's moments.


COMPARED = "qwen3/32k"
CASES = {
    "llama/16k": Case("llama", 2**14),
    "llama/64k/save-memory": Case("llama", 2**16, save_memory=True),
    "qwen3/64k": Case("qwen3", 2**16),
    COMPARED: Case("qwen3", 2**15, steps=3),
}


class Files(NamedTuple):
    """The models and the texts, in a temporary folder."""

    folder: Path
    device: torch.device
    small: bool

    def job(self, case: Case) -> Job:
        return Job(case.tokens // (1024 if self.small else 1), 1, 1, save_memory=case.save_memory)

    def model(self, kind: str) -> Path:
        if not (path := self.folder / kind).exists():
            (TINY if self.small else SHAPES[kind]).model(self.device, kind).save_pretrained(path)
            vocabulary = {"<end>": 0} | {str(word): word + 1 for word in range(WORDS)}
            words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
            words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
            PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(path)
        return path

    def arguments(self, case: Case, out: str) -> list[str]:
        """The rows are all the same, so that their order does not matter."""
        tokens, path = self.job(case).seq_len, self.folder / f"{out}.jsonl"
        words = torch.randint(WORDS, (tokens - 1,), generator=torch.Generator().manual_seed(0))
        path.write_text((json.dumps({"text": " ".join(map(str, words.tolist()))}) + "\n") * 2)
        options = f"--seq-len {tokens} --steps 99 --device {self.device.type}".split()
        options += ["--save-memory"] * case.save_memory
        return [str(self.model(case.model)), str(path), f"--out={self.folder / out}", *options]


def report(run: Run, label: str, steps: Steps, **more: float) -> None:
    peaks = {"allocated_GiB": steps.allocated / GIB, "reserved_GiB": steps.reserved / GIB}
    run.row(label, seconds=statistics.median(steps.seconds), **peaks, **more)


def measure(run: Run, files: Files, case: Case) -> Steps:
    began = time.perf_counter()
    script, arguments = Path(__file__).parents[1] / SCRIPT, files.arguments(case, "ours")
    steps = finetune_probe.watch(script, arguments, case.steps, ready=lambda: None)
    torch.compiler.reset()  # The next run starts as in a process of its own.
    gc.collect()
    torch.cuda.empty_cache()
    adviser = Adviser(AutoConfig.from_pretrained(files.model(case.model)), Machine(1))
    estimate = adviser.candidate(files.job(case)).estimate
    predicted = {"predicted_GiB": estimate.allocated / GIB, "predicted_seconds": estimate.seconds}
    report(run, "", steps, **predicted, seconds_in_all=time.perf_counter() - began)
    if run.on_gpu:
        error = abs(estimate.allocated / steps.allocated - 1)
        run.require("predicted peak's error", error, at_most=MOST_PEAK_ERROR)
    return steps


@contextmanager
def started(checkout: Path, files: Files) -> Iterator["subprocess.Popen[str]"]:
    """The other checkout loads its model while ours runs, and then waits for its turn."""
    case = CASES[COMPARED]
    command = [sys.executable, finetune_probe.__file__, str(checkout / SCRIPT), str(case.steps)]
    path = os.pathsep.join([str(checkout), str(checkout / "kernels")])
    with subprocess.Popen(
        [*command, *files.arguments(case, "theirs")],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def compare(run: Run, ours: Steps, checkout: Path, process: "subprocess.Popen[str]") -> None:
    output, _ = process.communicate("\n")
    if process.returncode:
        raise RuntimeError(f"The run of '{checkout}' ended with status {process.returncode}.")
    theirs = Steps(*json.loads(output.splitlines()[-1]))
    if not Path(theirs.library).is_relative_to(checkout):
        raise RuntimeError(f"The run of '{checkout}' has imported '{theirs.library}'.")
    report(run, "the other checkout", theirs)
    gap = distance(torch.tensor(ours.gradient), torch.tensor(theirs.gradient))
    run.require("gradient's error", gap, at_most=GRADIENT_LIMIT)
    if run.on_gpu:
        speed_up = statistics.median(theirs.seconds) / statistics.median(ours.seconds)
        run.require("times as fast", speed_up, at_least=LEAST_SPEED_UP)


@benchmark(__doc__, CASES, autograd_thread=True)
@click.option(
    "--against",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help=f"Another checkout of this project, to run {COMPARED} too.",
)
@switch("--small", help="Use tiny sizes, to try the script on a CPU.")
def main(run: Run, against: Path | None, small: bool) -> None:
    run.refuse_cpu_unless(small)
    if against and COMPARED not in run.selected:
        raise click.UsageError(f"--against needs --case {COMPARED}.")
    with TemporaryDirectory() as folder, ExitStack() as stack:
        files = Files(Path(folder), run.device, small)
        process = against and stack.enter_context(started(against, files))

        def run_case(name: str) -> None:
            ours = measure(run, files, CASES[name])
            if against and process and name == COMPARED:
                compare(run, ours, against, process)

        run.each(run_case)


if __name__ == "__main__":
    main()
