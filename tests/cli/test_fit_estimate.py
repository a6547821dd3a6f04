"""The estimate of a step's memory, against real allocations on the CPU and peaks on a GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers")

from transformers import AutoConfig, AutoModelForCausalLM

from ring_attention import hf
from ring_attention.cli import finetune_model
from ring_attention.cli.fit.advice import Adviser, loss_as_on_a_gpu
from ring_attention.cli.fit.bound import least_memory
from ring_attention.cli.fit.estimate import Estimator
from ring_attention.cli.fit.job import GIB, Job
from ring_attention.cli.fit.rehearsal import Rehearsal
from ring_attention.launch import launch
from ring_attention.planning.machine import Machine
from ring_attention.runtime import offload
from ring_kernels import reference
from support.model_steps import QWEN3_06B, QWEN3_8B

_SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "pad_token_id": 0,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "image_size": 32}
MODELS = {
    # Its activations outweigh its weights and the reference backend's tiles, so each saving shows.
    "qwen3": _SIZES | {
        "num_hidden_layers": 6, "hidden_size": 64, "num_attention_heads": 1, "vocab_size": 64,
    },
    "llama": _SIZES | {"tie_word_embeddings": True, "hidden_size": 256, "vocab_size": 2048},
    "deepseek_v3": _SIZES | _EXPERTS | _LATENT | {
        "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
        "num_key_value_heads": 2, "v_head_dim": 16,
    },
    "qwen3_5_text": _SIZES | {
        "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma3": {
        "text_config": _SIZES | {"sliding_window": 64, "sliding_window_pattern": 2},
        "vision_config": _VISION | {"num_hidden_layers": 1},
        "mm_tokens_per_image": 4,
    },
}  # fmt: skip
_COLLECTIVES = vars(dist).keys() & {
    "all_gather_single", "reduce_scatter_single",
    "all_gather_into_tensor", "reduce_scatter_tensor",  # Their names in older versions of PyTorch.
}  # fmt: skip


def _unseen_piece(piece):
    """The profiler does not see this memory, as a GPU's allocator would not."""
    return torch.frombuffer(bytearray(len(piece)), dtype=torch.uint8)


def _unseen(collective):
    """One of FSDP2's collectives, on copies and on a thread that the profiler does not see.

    gloo has buffers that NCCL has not, and the profiler would miss what gloo's threads free.
    """

    def run(output, input, async_op, **options):
        def on_copies():
            result = torch.empty_like(output)
            collective(result, input.clone(), **options)
            output.data.copy_(result)

        with ThreadPoolExecutor(1) as thread:
            thread.submit(on_copies).result()

    return run


def _peak_of_both_passes(path, job):
    """The most bytes that the command's own model allocates."""
    args = SimpleNamespace(name=str(path), compile=False, seed=0, **job._asdict())
    with (
        launch("cpu") as world,
        mock.patch.object(offload, "_host_piece", _unseen_piece),
        mock.patch.object(reference, "output_dtype", lambda dtype: dtype),  # As on a GPU.
        mock.patch.multiple(dist, **{x: _unseen(getattr(dist, x)) for x in _COLLECTIVES}),
    ):
        model = finetune_model.build(args.name, finetune_model.read_config(args.name))
        model, mesh = finetune_model.load(world, model, args).model, world.mesh(job.ring_size)
        ids = torch.arange(job.seq_len)[None] % 64
        shard = hf.shard_batch({"input_ids": ids}, mesh and mesh["ring"])
        gc.collect()  # The profiler would subtract what an earlier case has left.
        with torch.profiler.profile(profile_memory=True) as profile:
            loss_as_on_a_gpu(model, shard).backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    weights = sum(x.nbytes for x in model.parameters()) // job.ranks
    return weights + max(accumulate(x.nbytes() for x in events if x.name() == "[memory]"))


ALONE, BRIEF = Job(2048, 1, 1), Job(512, 1, 1)
CASES = {
    "dense": ("qwen3", ALONE),
    "offloaded": ("qwen3", ALONE._replace(save_memory=True)),
    "tiled": ("qwen3", ALONE._replace(save_memory=True, mlp_tiles=4)),
    "adapters": ("qwen3", ALONE._replace(lora_rank=8)),
    "experts and a latent": ("deepseek_v3", BRIEF),
    "hybrid": ("qwen3_5_text", BRIEF),
    "multimodal": ("gemma3", BRIEF),
    "on a ring": ("qwen3", Job(4096, 2, 2)),
    "FSDP2's buffers and a tied head": ("llama", Job(64, 2, 1)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_peak_is_within_5_percent_of_a_real_steps(ranks, tmp_path, case):
    name, job = CASES[case]
    if job.lora_rank:
        pytest.importorskip("peft")
    config = AutoConfig.for_model(name, **MODELS[name])
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path)
    real = max(ranks.run(job.ranks, _peak_of_both_passes, tmp_path, job))
    estimate = Adviser(config, Machine(job.ranks), fuses=False).candidate(job).estimate
    assert estimate.passes == pytest.approx(real, rel=0.05)
    assert least_memory(model, job).device < real + estimate.moments


SHORT = Job(2**15, 1, 1)
SAVING = {"save_memory": True, "mlp_tiles": 8}
# From docs/long-context.md, as a model, a job, `keep_attention`, the peak and a step's seconds.
MEASURED = {
    "hf.loss": (QWEN3_06B, SHORT, False, 5.9 * GIB, None),
    "keep_attention": (QWEN3_06B, SHORT, True, 9.3 * GIB, 1.28),
    "offload": (QWEN3_06B, SHORT._replace(save_memory=True), True, 5.1 * GIB, 1.28),
    "mlp_tiles": (QWEN3_06B, SHORT._replace(**SAVING), True, 4.2 * GIB, None),
    # Its weights were whole, as on one rank, and the emulation had 2.1 GB of its own.
    "emulated": (
        QWEN3_8B._replace(num_hidden_layers=3),
        Job(2**20, 1, 8, **SAVING),
        True,
        27.6e9,
        19.9,
    ),
}


@pytest.mark.parametrize("case", MEASURED)
def test_it_is_close_to_what_was_measured_on_a_gpu(case):
    shape, job, keep_attention, peak, seconds = MEASURED[case]
    model = shape.model(torch.device("meta"))
    hf.enable(model)
    hf.save_memory(model, offload=False, keep_attention=keep_attention, mlp_tiles=job.mlp_tiles)
    estimate = Estimator(Rehearsal(model, hf.loss), Machine(job.ring_size)).estimate(job)
    assert estimate.passes == pytest.approx(peak, rel=0.03)
    if seconds:
        assert estimate.seconds == pytest.approx(seconds, rel=0.1)


def test_an_embedding_for_each_layer_counts_once():
    """Gemma 4's is its largest weight, and its gradient arrives through the layers."""
    config = AutoConfig.for_model("gemma4_text", **_SIZES, vocab_size_per_layer_input=2**18)
    table = 4 * 2**18 * config.num_hidden_layers * config.hidden_size_per_layer_input
    estimate = Adviser(config, Machine(1)).candidate(Job(4096, 1, 1)).estimate
    assert estimate.allocated == pytest.approx(4 * table, rel=0.05)


def test_fusing_saves_memory_and_time():
    config = AutoConfig.for_model("qwen3", **QWEN3_8B._asdict())
    plain, fused = (
        Adviser(config, Machine(1), fuses=x).candidate(SHORT).estimate for x in (False, True)
    )
    assert fused.passes < plain.passes
    assert fused.product_seconds + fused.attention_seconds < fused.seconds < 0.9 * plain.seconds
