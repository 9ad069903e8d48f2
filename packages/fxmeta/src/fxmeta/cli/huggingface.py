"""Build a Hugging Face model from its config alone, with a batch that has labels."""

from __future__ import annotations

import os
import re
from typing import Any

import torch
from torch import nn

# In order of preference, for a config that names none of them: `AutoModelFor<task>`, and the
# `MODEL_FOR_<TASK>_MAPPING` that lists the architectures which have it.
_TASKS = {
    "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "MaskedLM": "MASKED_LM",
    "CausalLM": "CAUSAL_LM",
    "ImageClassification": "IMAGE_CLASSIFICATION",
    "SequenceClassification": "SEQUENCE_CLASSIFICATION",
    "TokenClassification": "TOKEN_CLASSIFICATION",
}
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def build_from_config(
    source: str,
    *,
    device: torch.device,
    batch_size: int = 8,
    length: int | None = None,
    image_size: int | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    """Give the model, in training mode with random weights, and its keyword arguments."""
    source = os.path.expanduser(source)
    _check_source(source)
    try:
        import transformers
    except ImportError:
        raise ValueError(f"{source} needs the transformers package; install it") from None

    config = _read_config(transformers, source)
    task = _choose_task(transformers, config, source)
    dtype = dtype or config.dtype or torch.float32
    with device:
        if task == "ImageClassification":
            if length is not None:
                raise ValueError(f"{source} takes images: give an image size, not a length")
            batch = _image_batch(config, batch_size, image_size, dtype)
        else:
            if image_size is not None:
                raise ValueError(f"{source} takes text: give a length, not an image size")
            batch = _text_batch(config.get_text_config(), task, batch_size, length)
        if hasattr(config, "use_cache"):
            config.use_cache = False
        auto_class = getattr(transformers, f"AutoModelFor{task}")
        model = auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
    return model.train(), batch


def _check_source(source: str) -> None:
    """Refuse a mistyped path here, before it is taken for an id and looked up online."""
    if os.path.isdir(source):
        if not os.path.isfile(os.path.join(source, "config.json")):
            raise ValueError(f"the folder {source} has no config.json")
    elif os.path.exists(source):
        if not source.endswith(".json"):
            raise ValueError(f"{source} is not a config; give its folder, or file.py:function")
    elif source.endswith(".json") or not _HUB_ID.fullmatch(source):
        raise ValueError(
            f"{source!r} is not a file, a folder, a Hugging Face id or file.py:function"
        )


def _read_config(transformers: Any, source: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"{source} needs code of its own, which is never run unasked; "
                "build it in a function and give file.py:function"
            ) from error
        cause = str(error).strip().partition("\n")[0]
        kind = "" if os.path.exists(source) else ", which is no local folder, from Hugging Face"
        raise ValueError(f"cannot read the config of {source}{kind}: {cause}") from error


def _choose_task(transformers: Any, config: Any, source: str) -> str:
    classes = {}
    for task, name in _TASKS.items():
        mapping = getattr(transformers, f"MODEL_FOR_{name}_MAPPING")
        if type(config) in mapping:
            found = mapping[type(config)]
            classes[task] = {c.__name__ for c in (found if isinstance(found, tuple) else [found])}
    named = [task for task in classes if classes[task] & set(config.architectures or ())]
    # Any other head of an encoder-decoder, such as Whisper's causal one, is half the model.
    is_pair = getattr(config, "is_encoder_decoder", False)
    usual = [task for task in classes if task == "Seq2SeqLM" or not is_pair]
    if not named + usual:
        raise ValueError(
            f"{source} is a {config.model_type} model, for which no batch is known; "
            "build both in a function and give file.py:function"
        )
    return (named + usual)[0]


def _text_batch(config: Any, task: str, rows: int, length: int | None) -> dict[str, torch.Tensor]:
    positions = getattr(config, "max_position_embeddings", None)
    limit = positions if isinstance(positions, int) and positions > 0 else None
    # A power of two: RoBERTa's table has 514 rows, of which tokens can use 512.
    length = length or min(1024, 2 ** ((limit or 1024).bit_length() - 1))
    # On `meta` nothing would notice a position past the end of a learned table.
    if limit and length > limit and not getattr(config, "rope_parameters", None):
        raise ValueError(f"a length of {length} is more than the model's {limit} positions")
    tokens = torch.randint(config.vocab_size, (rows, length))
    if task == "SequenceClassification":
        labels = _class_labels(config, (rows,))
    elif task == "TokenClassification":
        labels = torch.randint(config.num_labels, (rows, length))
    else:
        labels = tokens.clone()
    return {"input_ids": tokens, "labels": labels}


def _image_batch(
    config: Any, rows: int, side: int | None, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    if side and hasattr(config, "image_size"):
        config.image_size = side
    size = side or getattr(config, "image_size", 224)
    shape = (size, size) if isinstance(size, int) else size
    pixels = torch.randn(rows, getattr(config, "num_channels", 3), *shape, dtype=dtype)
    return {"pixel_values": pixels, "labels": _class_labels(config, (rows,))}


def _class_labels(config: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """Labels of the type that the model's loss takes: classes, or numbers to regress on."""
    problem = getattr(config, "problem_type", None)
    if config.num_labels == 1 or problem in ("regression", "multi_label_classification"):
        return torch.rand(*shape, config.num_labels)
    return torch.randint(config.num_labels, shape)
