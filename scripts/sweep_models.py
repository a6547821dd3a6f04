"""Compare a small copy of every type of language model in transformers with its unsharded run.

    python scripts/sweep_models.py --page docs/models.md

It exits with 1 if any is wrong or crashes.
"""

import copy
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import click
import transformers
from transformers.models.auto import modeling_auto

from ring_attention.cli.local_ring import compare_all
from ring_attention.hf.verify.compare import Verdict

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "multimodal": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    "media": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,  # With images, video and sound.
}
OUTCOMES = ("matches", "refused", "unbuilt", "wrong", "crashes")  # From the best to the worst.

# Some types' defaults are incomplete, or leave out a kind of layer that their checkpoints have.
_CONVOLVING = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_COMPASS = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": None,
    },
}
_SPARSE = {"num_hidden_layers": 2, "sparse_attention_config": {"sparse_attention_freq": [0, 1]}}
_SHARING = {"index_topk_freq": 2}
_NGRAMS = {"ple_layer_ids": [2], "eos_token_id": 1}
_QWEN4_EXP = _NGRAMS | {
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256},
    **{"indexer_budget": 2048, "indexer_compress_ratio": 4},
}
_IMAGE_WORDS = {"vocabulary_map": {"<image>": 1, "IMGIMGAZ": 0}}
COMPLETIONS: dict[str, dict[str, Any]] = {
    "chameleon": _IMAGE_WORDS,
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "deepseek_ocr2": {
        "text_config": {
            "num_hidden_layers": 2,
            "mlp_layer_types": ["dense", "sparse"],
            "num_experts_per_tok": 2,
        }
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"num_hidden_layers": 4, "compress_ratios": [0, 128, 4, 4]},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": _IMAGE_WORDS,
    "esm": {"vocab_size": 33, "pad_token_id": 1, "position_embedding_type": "rotary"},
    "gemma4_assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
    "glm5_next": {"text_config": _SHARING},
    "glm_moe_dsa": _SHARING,
    "granite4_vision": {"downsample_rate": "1/7", "deepstack_layer_map": [[-1, 0]]},
    "granitemoehybrid": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl": {
        "text_config": {
            "head_dim": 128,
            "rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]},
        }
    },
    "lfm2": _CONVOLVING,
    "lfm2_moe": _CONVOLVING,
    "minimax_m3_vl": {"text_config": _SPARSE},
    "minimax_m3_vl_text": _SPARSE,
    "ministral": {"head_dim": 128},
    "mistral_large4": {"text_config": _SHARING | {"kv_source_layers": [0, 0, *range(2, 72)]}},
    "nemotron": {"num_key_value_heads": 8},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 1},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 1},
    "qwen4_exp": {"text_config": _QWEN4_EXP},
    "qwen4_exp_text": _QWEN4_EXP,
    "qwen4_moe": {"text_config": _NGRAMS},
    "qwen4_moe_text": _NGRAMS,
    "step3p7": {"text_config": {"sliding_window": 512}},
}

# Some have no encoders by default, or none of the masks that their checkpoints have for images.
_GEMMA4 = {
    "text_config": {"use_bidirectional_attention": "vision"},
    "vision_config": {},
    "audio_config": {},
}
WITH_ENCODERS: dict[str, dict[str, Any]] = {
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "nemotron_h_omni": {"audio_config": {"model_type": "parakeet_encoder"}},
}


@click.command(help=__doc__)
@click.argument("types", nargs=-1)
@click.option("--kind", type=click.Choice(list(KINDS)), default="causal", help="Which types.")
@click.option("--ranks", type=click.IntRange(2), multiple=True, default=(2, 3), help="Ring sizes.")
@click.option(
    "--page",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A page whose table for this kind is rewritten.",
)
def main(types: tuple[str, ...], kind: str, ranks: tuple[int, ...], page: Path | None) -> None:
    if unknown := [name for name in types if name not in KINDS[kind]]:
        raise click.UsageError(f"transformers has no {kind} language model of type {unknown[0]!r}.")
    if page and (types or _marker(kind) not in page.read_text()):
        raise click.UsageError(f"--page needs all types, and a page that has {_marker(kind)}.")
    transformers.logging.set_verbosity_error()
    subject = "media" if kind == "media" else "text"
    configs = {}
    verdicts: dict[tuple[str, str], Verdict] = {}  # By type, and by text or kind of media.
    for name in types or sorted(KINDS[kind]):
        try:
            configs[name] = default_config(name, kind)
        except Exception as error:
            unbuilt = Verdict("unbuilt", f"It has no default configuration: {error!r:.99}")
            verdicts |= {(name, subject): unbuilt} if subject == "text" else {}
    for size in ranks:
        results = compare_all([*configs.values()], size, 120, [subject])
        for name, found in zip(configs, results, strict=True):
            for on, verdict in found.items():
                worst = f"{verdict.error:.1e} in " * bool(verdict.error)
                row = f"{size} ranks  {name:<28}{on:<6}{verdict.outcome:<9}{worst}{verdict.detail}"
                print(row, flush=True)
                verdicts[name, on] = max(verdicts.get((name, on), verdict), verdict, key=_badness)

    worst_of = {name: x for (name, _), x in sorted(verdicts.items(), key=lambda x: _badness(x[1]))}
    counts = Counter(verdict.outcome for verdict in worst_of.values())
    print(", ".join(f"{outcome}: {counts[outcome]}" for outcome in OUTCOMES))
    if page:
        before, _, after = page.read_text().split(_marker(kind))
        rows = media_table(verdicts) if kind == "media" else table(worst_of)
        page.write_text(_marker(kind).join([before, rows, after]))
    sys.exit(1 if counts["wrong"] or counts["crashes"] else 0)


def default_config(name: str, kind: str) -> Any:
    settings = COMPLETIONS.get(name, {}) | (WITH_ENCODERS.get(name, {}) if kind == "media" else {})
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(settings))
    if kind == "causal" and name in KINDS["masked"]:  # BERT and its like can be either.
        config.is_decoder = True
    return config


def table(verdicts: dict[str, Verdict]) -> str:
    """The types by outcome, and the refused ones by their reason."""
    groups = defaultdict(list)
    for name, verdict in sorted(verdicts.items()):
        reason = ""
        if verdict.outcome == "refused":
            reason = re.sub(r"^\w+ cannot run on a ring: |\. .*", "", verdict.detail)
            reason = ": " + re.sub(
                r"of type '\w+'", "of another type", re.sub(r"^[A-Z]\w+", "it", reason)
            )
        groups[OUTCOMES.index(verdict.outcome), reason].append(name)
    titles = (
        "Match",
        "Refused",
        "Untested, since no small copy runs even unsharded",
        *OUTCOMES[3:],
    )
    rows = [
        f"| {titles[outcome]}{reason} | {len(names)} | {', '.join(names)} |"
        for (outcome, reason), names in sorted(groups.items())
    ]
    header = f"| In transformers {transformers.__version__} | Count | Types |"
    return "\n".join(["", "", header, "|---|---|---|", *rows, "", ""])


def media_table(verdicts: dict[tuple[str, str], Verdict]) -> str:
    """The types by how they take images, video and sound."""
    words = {"matches": "Whole", "unbuilt": "Untested"}
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for (name, kind), verdict in sorted(verdicts.items()):
        word = words.get(verdict.outcome, verdict.outcome.capitalize())
        cells[name][kind] = (
            "Once" if verdict.outcome == "matches" and verdict.encodes_once else word
        )
    groups = defaultdict(list)
    for name, row in cells.items():
        groups[tuple(row.get(kind, "") for kind in ("image", "video", "audio"))].append(name)
    rows = [
        f"| {' | '.join(row)} | {len(names)} | {', '.join(names)} |"
        for row, names in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))
    ]
    header = (
        f"| Images | Video | Sound | Count | Types in transformers {transformers.__version__} |"
    )
    return "\n".join(["", "", header, "|---|---|---|---|---|", *rows, "", ""])


def _marker(kind: str) -> str:
    return f"<!-- {kind} -->"


def _badness(verdict: Verdict) -> tuple[int, float]:
    return OUTCOMES.index(verdict.outcome), verdict.error


if __name__ == "__main__":
    main()
