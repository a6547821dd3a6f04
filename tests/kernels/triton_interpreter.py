"""A process in which Triton interprets its kernels, so that they run without a GPU."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest import mock

import pytest
import torch


@pytest.fixture(scope="module")
def interpreted():
    """Call a module-level function in that process."""
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):  # Read as kernels are defined.
            pool.submit(torch.set_num_threads, 1).result()
        yield lambda function, *args: pool.submit(function, *args).result()
