"""Comparing architectures with their unsharded runs, on a ring of local CPU processes."""

import multiprocessing
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator, Sequence
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist
import transformers

from ring_attention.hf.comparison import Verdict, compare

_START = 120  # Seconds for processes to start and import, beside those for their first model.


def compare_all(configs: Sequence[Any], size: int, timeout: float) -> Iterator[Verdict]:
    """A verdict for each of `configs`. After a crash, the next one gets new processes."""
    done = 0
    while done < len(configs):
        for verdict in _until_a_crash(configs[done:], size, timeout):
            done += 1
            yield verdict


def _until_a_crash(configs: Sequence[Any], size: int, timeout: float) -> Iterator[Verdict]:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = [], []
        try:
            for rank in range(size):
                here, there = context.Pipe()
                arguments = there, f"{folder}/store", rank, size, timeout + _START
                processes.append(context.Process(target=_serve, args=arguments, daemon=True))
                processes[-1].start()
                there.close()
                pipes.append(here)
            for index, config in enumerate(configs):
                verdict = _ask(pipes, config, timeout + _START * (index == 0))
                yield verdict
                if verdict.outcome == "crashes":
                    return
        finally:
            for process in processes:
                process.kill()
                process.join()


def _ask(pipes: list[Any], config: Any, timeout: float) -> Verdict:
    verdicts, pending = [], list(pipes)
    try:
        for pipe in pipes:
            pipe.send(config)
        while pending:
            ready: list[Any] = wait(pending, timeout)
            if not ready:
                return Verdict("crashes", f"A rank gave no answer within {timeout:g} s.")
            pending.remove(ready[0])
            verdicts.append(ready[0].recv())
            if verdicts[-1].outcome == "crashes":
                return verdicts[-1]
    except (EOFError, OSError):
        return Verdict("crashes", "A rank died.")
    return max(verdicts, key=lambda verdict: verdict.error)


def _serve(pipe: Connection, store: str, rank: int, size: int, timeout: float) -> None:
    torch.set_num_threads(1)
    # transformers 5.17 would call these packages' GPU kernels on the CPU. `None` fails an import.
    sys.modules.update(dict.fromkeys(("fla", "causal_conv1d", "mamba_ssm")))  # type: ignore[arg-type]
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
    )
    while True:
        config = pipe.recv()
        try:
            pipe.send(compare(config))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{place.filename.rpartition('/')[2]}:{place.lineno}"
            pipe.send(Verdict("crashes", f"{type(error).__name__} at {where}: {error}"))
