"""What `ring-attention finetune` refuses at once. `test_fit_estimate.py` holds it to real steps."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("transformers")

import transformers

from ring_attention.cli import finetune_model
from ring_attention.cli.fit import bound
from ring_attention.cli.fit.job import GIB, Job
from ring_attention.launch import World

CPU, GPU = World(torch.device("cpu")), World(torch.device("cuda", 0))


@pytest.fixture(scope="module")
def qwen3_8b():
    sizes = {"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    with torch.device("meta"):
        return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes))


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """Eight GPUs of 80 GiB, in a host of 512."""
    gpu = SimpleNamespace(total_memory=80 * GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(bound.psutil, "virtual_memory", lambda: SimpleNamespace(total=512 * GIB))
    monkeypatch.setattr(bound.psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")


def test_the_bound_has_the_documented_bytes_of_offloading(qwen3_8b):
    least = bound.least_memory(qwen3_8b, Job(2**20, 8, 8, save_memory=True))
    assert least.offloaded == 72 * GIB  # The log-sum-exps make it 73.


def test_weights_that_are_yet_to_be_tied_count_once():
    config, job = (
        transformers.Qwen3Config(num_hidden_layers=1, tie_word_embeddings=True),
        Job(8, 1, 1),
    )
    with torch.device("meta"):
        tied = transformers.Qwen3ForCausalLM(config)
    assert bound.least_memory(finetune_model.build("", config), job) == bound.least_memory(
        tied, job
    )


@pytest.mark.parametrize(
    ("world", "job", "message", "remedy"),
    [
        (GPU, Job(1024, 1, 1), "105.2 GiB of each GPU's.* 80.0.*--lora-rank", {"lora_rank": 8}),
        (GPU, Job(2**19, 8, 4), "each GPU's.*raise --ring-size", {"ring_size": 8}),
        (GPU, Job(2**19, 8, 8, rows=2), "each GPU's.*lower --batch-size", {"rows": 1}),
        (GPU, Job(2**17, 2, 1, save_memory=True), "576.0 GiB of pinned", {"seq_len": 2**16}),
        (CPU, Job(2**20, 8, 8, save_memory=True), "of host memory.* 512.0", {"seq_len": 2**19}),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_a_remedy(qwen3_8b, world, job, message, remedy):
    with pytest.raises(ValueError, match=f"{message}.*ring-attention plan --model"):
        bound.refuse_what_cannot_fit(world, qwen3_8b, job)
    bound.refuse_what_cannot_fit(world, qwen3_8b, job._replace(**remedy))
