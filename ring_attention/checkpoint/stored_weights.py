"""A pretrained model's weights as its files hold them, which are mapped and not copied."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils import cached_file

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class StoredWeights(NamedTuple):
    tensors: dict[str, Tensor]  # By the names of `AutoModelForCausalLM`'s `state_dict`.
    ties: dict[str, str]  # For each further name of a tied weight, its first one.


def load_stored(name: str) -> StoredWeights:
    """The weights of the model `name`, each in a dtype that holds its stored value exactly."""
    torch.manual_seed(0)  # A weight that the files lack must be the same at every start.
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    firsts = {weight: key for key, weight in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    ties = {key: firsts[weight] for key, weight in named if firsts[weight] != key}
    tensors = model.state_dict()

    # transformers rounds all to the configuration's dtype, though files may keep some in fp32. It
    # also changes how their names begin.
    prefixes = re.compile(rf"^((model|language_model|{re.escape(model.base_model_prefix)})\.)*")
    keys = {prefixes.sub("", key): ties.get(key, key) for key in tensors}
    for file in weight_files(name):
        for stored_key in file.offset_keys():
            if key := keys.get(prefixes.sub("", stored_key)):
                stored, loaded = file.get_tensor(stored_key), tensors[key]
                if stored.dtype != loaded.dtype and stored.to(loaded.dtype).equal(loaded):
                    tensors[key] = stored
    return StoredWeights({key: tensors[ties.get(key, key)] for key in tensors}, ties)


def weight_files(name: str) -> Iterator[Any]:
    """The safetensors files of a model that has been loaded, and so is on this machine."""
    folder = Path(str(cached_file(name, "config.json"))).parent
    files = set()
    if (folder / WEIGHTS).exists():
        files = {WEIGHTS}
    elif (folder / INDEX).exists():
        files = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    for file in sorted(files):
        with safe_open(folder / file, "pt") as opened:
            yield opened
