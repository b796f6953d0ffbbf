"""A model's config and tokenizer, and the checks that need no weights."""

from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PretrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from harness.checkpoints.weightfiles import read_json
from harness.config import Model
from harness.errors import BadInput, suggest

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")

# transformers 5 accepts these, but stores them under another name.
_RENAMED_KEYS = {"rope_theta", "rope_scaling"}
_PLAIN_ROPE = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}  # with GPT-NeoX's names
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
    if not model.config and not (IS_TRANSFORMERS_4 and "rope_parameters" in stored):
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
        return type(config).from_dict(_with_rope_as_read(stored, model.config))
    except Exception as error:  # each config class has its own errors
        raise BadInput(f"The config does not make a valid model: {' '.join(str(error).split())}") from error


def _with_rope_as_read(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 saves RoPE's settings as `rope_parameters` and prefers those to an override of the older keys.
    transformers 4 reads only the older keys, and would run with its defaults."""
    rope = stored.get("rope_parameters")
    if not rope:
        return stored
    if "rope_theta" not in rope:  # one set for each kind of layer
        if IS_TRANSFORMERS_4 or _RENAMED_KEYS & overrides.keys():
            raise ValueError("this checkpoint's RoPE differs by layer, so it needs transformers 5 and rope_parameters")
        return stored
    if "rope_scaling" in overrides:
        rope = {key: rope[key] for key in _PLAIN_ROPE if key in rope} | (overrides["rope_scaling"] or {})
    rope = rope | {key: overrides[key] for key in _PLAIN_ROPE if key in overrides}
    rest = {key: value for key, value in stored.items() if key not in ("rope_parameters", *_RENAMED_KEYS)}
    if not IS_TRANSFORMERS_4:
        return rest | {"rope_parameters": rope}
    scaling = {key: value for key, value in rope.items() if key not in _PLAIN_ROPE}
    older = {name: rope[key] for key, neox_key in _PLAIN_ROPE.items() if key in rope for name in (key, neox_key)}
    return rest | older | {"rope_scaling": None if scaling in ({}, {"rope_type": "default"}) else scaling}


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
    path = Path(source) / "tokenizer_config.json"
    settings = read_json(path) if IS_TRANSFORMERS_4 and path.exists() else {}
    # transformers 5 saves a list under a key that 4 has for a mapping, and has renamed a class.
    options: dict[str, Any] = {}
    if isinstance(extra := settings.get("extra_special_tokens"), list):
        options = {"extra_special_tokens": {}, "additional_special_tokens": extra}
    if settings.get("tokenizer_class") == "TokenizersBackend":
        return transformers.PreTrainedTokenizerFast.from_pretrained(source, **options)
    options |= {"revision": revision, "trust_remote_code": model.trust_remote_code}
    return AutoTokenizer.from_pretrained(source, **options)


def checkpoint_generation_config(model: Model, config: PretrainedConfig) -> GenerationConfig:
    if not model.shape and (Path(model.name) / "generation_config.json").exists():
        return GenerationConfig.from_pretrained(model.name)
    return GenerationConfig.from_model_config(config)


def end_tokens(model: Model, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    ids = checkpoint_generation_config(model, config).eos_token_id
    if ids is None and tokenizer is not None:
        ids = tokenizer.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
