"""The export of a tuned model for `from_pretrained`: whole, in its own dtype, and atomic."""

import copy
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig
from transformers.utils import cached_file

from ring_attention.checkpoint.files import replacing, sha256_of
from ring_attention.checkpoint.stored_weights import INDEX, weight_files
from ring_attention.patching import keys_ignored_in_loading

_MODEL_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "*.safetensors",
    "pytorch_model*.bin",
)
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
_OTHER_FILES = (
    INDEX,
    "pytorch_model.bin.index.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*",
    "merges.txt",
    "vocab.json",
    "tokenizer.model",
)
_BASE = "base-with-new-rope"
_RECORD = "export.json"  # The SHA-256 of each file that was exported here, and so may be replaced.
_ONE_FILE = 2**62  # One rename replaces one file, so several could be left half old and half new.


def check_destination(out: Path, name: str, has_checkpoint: bool) -> None:
    """Refuse a folder in which a run on the model `name` would overwrite what it did not make."""
    if Path(name).resolve() in (out.resolve(), (out / _BASE).resolve()):
        raise ValueError(
            f"--out '{out}' is the model's own folder, and the model would be overwritten. Use "
            "another --out. To resume a run that began here, move its checkpoint.* and shards-* "
            "there."
        )
    found = [file for pattern in _MODEL_FILES for file in out.glob(pattern)]
    if found and not has_checkpoint:
        raise ValueError(
            f"--out '{out}' holds a model, with '{found[0].name}', and no checkpoint of this run. "
            "It would be overwritten. Use another --out, or move that model away."
        )


class Original:
    """The model `name` with its own dtype and all its parts, of which `trained` may be only one.

    `AutoModelForCausalLM` leaves some models' encoders of images out, and no class of transformers
    loads a head that predicts several tokens. This is made before the first step, so that a model
    that cannot be exported costs no training.
    """

    def __init__(self, name: str, trained: Any, config: Any) -> None:
        is_whole = type(config) is type(trained.config)
        loader = AutoModelForCausalLM if is_whole else AutoModelForImageTextToText
        self._model: Any = loader.from_pretrained(name, config=copy.deepcopy(config), dtype="auto")
        self._names = (
            {key: key for key in trained.state_dict()}
            if is_whole
            else _names_within(self._model, trained)
        )
        if strays := set(self._names.values()) - self._model.state_dict().keys():
            raise ValueError(
                f"'{name}' cannot be exported whole: {type(self._model).__name__} has no "
                f"{min(strays)}. Pass --lora-rank, or save its language model alone and tune that."
            )
        self._weights = self._model.state_dict() | dict(_lost_in_loading(name, self._model))
        # transformers loads settings that it refuses to save, such as a temperature with no
        # sampling, so `save` writes them itself.
        self._generation = self._model.generation_config
        self._model.generation_config = GenerationConfig()
        self._processor: dict[str, bytes] = {}
        for file in _PROCESSOR_FILES:
            with suppress(OSError):  # Most models have none of them.
                self._processor[file] = Path(str(cached_file(name, file))).read_bytes()

    def update(self, key: str, weight: Tensor) -> None:
        """Put the trained model's `weight` in its place, rounded to the dtype there."""
        self._weights[self._names[key]].copy_(weight)

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(folder, state_dict=self._weights, max_shard_size=_ONE_FILE)
        self._generation.to_json_file(folder / "generation_config.json")
        for file, content in self._processor.items():
            (folder / file).write_bytes(content)


class Adapters:
    """The adapters of peft's `model`, with the methods of `Original`.

    A `base` is saved in a folder of `out`, which the adapters then name as their model.
    """

    def __init__(self, model: Any, base: Original | None, out: Path) -> None:
        self._model, self._base, self._weights = model, base, dict[str, Tensor]()
        if base:
            model.active_peft_config.base_model_name_or_path = str(out.resolve() / _BASE)

    def update(self, key: str, weight: Tensor) -> None:
        self._weights[key] = weight.cpu()

    def save(self, folder: Path) -> None:
        if self._base:
            self._base.save(folder / _BASE)
        # By default, peft would look the base model up to see if its embedding was resized.
        self._model.save_pretrained(folder, state_dict=self._weights, save_embedding_layers=False)


def export(
    out: Path, model: Original | Adapters, tokenizer: Any, note: Callable[[str], object]
) -> None:
    """Save `model` and `tokenizer` in `out`. If they cannot be written, that is as it was."""
    with _staged(out) as staging:
        model.save(staging)
        tokenizer.save_pretrained(staging)
        if (out / "README.md").exists():  # peft's blank card must not replace the user's.
            (staging / "README.md").unlink(missing_ok=True)
        if kept := _make_way(out, staging):
            note(f"'{out}' held a model that is not known to be this run's. It is now in '{kept}'.")


def _make_way(out: Path, staging: Path) -> Path | None:
    """Move the model in `out` to a new folder, unless all its files are of an earlier export."""
    new = [path for path in staging.rglob("*") if path.is_file()]
    patterns = *_MODEL_FILES, *_PROCESSOR_FILES, *_OTHER_FILES
    old = {path for pattern in patterns for path in out.glob(pattern)}
    old |= {out / path.relative_to(staging) for path in new}
    hashes = {path: sha256_of(path) for path in old if path.is_file()}
    known = set()
    with suppress(OSError, TypeError, ValueError):  # Version 0.1.0 kept no record.
        known = set(json.loads((out / _RECORD).read_bytes()))
    # A kill may leave files of both exports, so the record has both.
    recorded = (known & set(hashes.values())) | set(map(sha256_of, new))
    with replacing(out / _RECORD) as file:
        file.write(json.dumps(sorted(recorded), indent=1).encode())
    if known.issuperset(hashes.values()):
        return None
    kept = next(path for n in count(1) if not (path := out / f"earlier-model-{n}").exists())
    for path in hashes:
        (kept / path.relative_to(out)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(kept / path.relative_to(out))
    return kept


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A folder to write in, whose files move to `out` once all are whole and on the disk."""
    staging = out / "export.partial"  # Its name is fixed, so that killed exports do not pile up.
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir()
        yield staging
        files = [path for path in staging.rglob("*") if path.is_file()]
        for file in files:
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
            (out / file.relative_to(staging)).parent.mkdir(exist_ok=True)
        # The configuration goes last, since without it a first export does not load at all.
        for file in sorted(files, key=lambda f: f.name in ("config.json", "adapter_config.json")):
            file.replace(out / file.relative_to(staging))
    except MemoryError:
        raise
    except Exception as error:  # For a full disk, tokenizers raises a plain `Exception`.
        raise ValueError(
            f"The model cannot be saved in '{out}': {error}. The checkpoint is whole. If the disk "
            "is full, free some space. Then run this again."
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _names_within(whole: Any, part: Any) -> dict[str, str]:
    """What `whole` calls each weight of `part`, which is its language model with the head."""
    old, new = _prefixes(part), _prefixes(whole)
    names = {key: key for key in part.state_dict()}
    for before, after in zip(old, new, strict=True):
        names |= {key: after + key.removeprefix(before) for key in names if key.startswith(before)}
    return names


def _prefixes(model: Any) -> tuple[str, str]:
    """How the names start in the module that holds the embedding, and in the head."""
    names: dict[nn.Module, str] = {module: name for name, module in model.named_modules()}
    backbone, dot, _ = names[model.get_input_embeddings()].rpartition(".")
    return backbone + dot, names[model.get_output_embeddings()] + "."


def _lost_in_loading(name: str, model: Any) -> Iterator[tuple[str, Tensor]]:
    """The stored tensors that `model` has no place for, and those in fp32 that it has rounded."""
    own, tied = model.state_dict(), model.all_tied_weights_keys
    ignored = keys_ignored_in_loading(model)
    for file in weight_files(name):
        for key in file.offset_keys():
            if key in own:
                is_rounded = file.get_slice(key).get_dtype() == "F32" and own[key].itemsize == 2
                is_lost = is_rounded and key not in {*tied, *tied.values()}
            else:
                # Some files leave the backbone's prefix out, and a pattern may match too much.
                is_loaded = f"{model.base_model_prefix}.{key}" in own
                is_lost = not is_loaded and any(re.search(pattern, key) for pattern in ignored)
            if is_lost:
                yield key, file.get_tensor(key)
