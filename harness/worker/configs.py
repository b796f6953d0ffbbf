"""A model's config and tokenizer, and the checks that need no weights."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PretrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from harness.config import Model
from harness.errors import BadInput, suggest

# transformers 5 accepts these, but stores them under another name.
_RENAMED_KEYS = {"rope_theta", "rope_scaling"}
_WINDOW_KEYS = ("max_position_embeddings", "max_seq_len", "n_positions", "seq_length")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "*.tiktoken")


def hub_options(model: Model) -> dict[str, Any]:
    return {"revision": model.revision, "trust_remote_code": model.trust_remote_code}


def load_config(model: Model) -> PretrainedConfig:
    try:
        stored = dict(model.shape) or PretrainedConfig.get_config_dict(model.name, revision=model.revision)[0]
        config = (
            AutoConfig.for_model(**stored)
            if model.shape
            else AutoConfig.from_pretrained(model.name, **hub_options(model))
        )
    except (OSError, ValueError, KeyError) as error:
        if "trust_remote_code" in str(error):
            raise BadInput(
                "This checkpoint needs its own Python code.\nRead that code, then add model.trust_remote_code=true."
            ) from error
        raise BadInput(
            f"The model's config.json cannot be used: {str(error).strip().splitlines()[0]}\n"
            "Name a decoder-only transformers checkpoint that this version of transformers knows."
        ) from error
    if not model.config:
        return config
    known = {*stored, *config.to_dict(), *config.attribute_map, *_RENAMED_KEYS}
    for key, value in model.config.items():
        if key not in known:
            raise BadInput(f"model.config.{key} is not a key of a {config.model_type} config.\n{suggest(key, known)}")
        key = config.attribute_map.get(key, key)
        merge = isinstance(value, dict) and isinstance(stored.get(key), dict)
        stored[key] = {**stored[key], **value} if merge else value
    try:
        # Built anew rather than patched, so that derived values such as head_dim follow.
        return type(config).from_dict(stored)
    except Exception as error:  # each config class has its own errors
        raise BadInput(f"model.config does not make a valid model: {' '.join(str(error).split())}") from error


def require_decoder(config: PretrainedConfig) -> None:
    kind = config.model_type
    causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    encoder = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    if not causal or encoder or getattr(config, "is_encoder_decoder", False):
        raise BadInput(f"This is a {kind} model, and only decoder-only language models can be run.\nName one of those.")


def find_window(config: PretrainedConfig) -> tuple[str, int] | None:
    """The config key that limits a sequence's length, and its value."""
    text = config.get_text_config()
    return next(((key, getattr(text, key)) for key in _WINDOW_KEYS if getattr(text, key, None)), None)


def load_tokenizer(model: Model) -> PreTrainedTokenizerBase | None:
    """The tokenizer, or None for random weights that come with none."""
    if model.shape and not model.tokenizer:
        return None
    source = model.tokenizer or model.name
    # Without its files, transformers would build an empty tokenizer and say nothing.
    if Path(source).is_dir() and not any(any(Path(source).glob(name)) for name in _TOKENIZER_FILES):
        if model.weights == "random" and not model.tokenizer:
            return None
        raise BadInput(f"{source} has no tokenizer.\nName a hub id or folder that has it with model.tokenizer=.")
    revision = None if model.tokenizer else model.revision
    return AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=model.trust_remote_code)


def checkpoint_generation_config(model: Model, config: PretrainedConfig) -> GenerationConfig:
    if not model.shape and (Path(model.name) / "generation_config.json").exists():
        return GenerationConfig.from_pretrained(model.name)
    return GenerationConfig.from_model_config(config)


def end_tokens(model: Model, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    ids = checkpoint_generation_config(model, config).eos_token_id
    if ids is None and tokenizer is not None:
        ids = tokenizer.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
