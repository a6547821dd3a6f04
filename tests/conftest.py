import os
from collections import Counter

import pytest
import torch
from hypothesis import settings

import deepspeed_folder
from ring_attention.local_ranks import LocalRanks

pytest.register_assert_rewrite("oracle")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# All processes then share what cuDNN has compiled.
os.environ.setdefault("FLEX_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")


def pytest_configure():
    # The workers fill the cores, so a worker's other threads would mostly spin.
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """The tutorial runs first: it needs 7 GB, and by the end the workers and ranks hold 13 GB.

    The files with the most tests follow, so that the workers end together.
    """
    tests = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name != "test_tutorial.py", -tests[item.path]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_runtest_teardown():
    # Parallel workers share the GPU, so none may keep the memory of its largest test.
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def ranks():
    """Processes on gloo: `ranks.run(size, function, *args)`."""
    with LocalRanks("gloo") as pool:
        yield pool


@pytest.fixture(scope="session")
def deepspeed_ranks():
    """Processes on gloo, and the only ones that can import DeepSpeed."""
    if not deepspeed_folder.FOLDER.exists():
        pytest.skip(f"needs DeepSpeed in {deepspeed_folder.FOLDER}, where make test puts it")
    with LocalRanks("gloo", deepspeed_folder.use) as pool:
        yield pool


@pytest.fixture(scope="session")
def nccl_ranks():
    """Processes on NCCL, which share a GPU when there are too few."""
    with LocalRanks("nccl") as pool:
        yield pool
