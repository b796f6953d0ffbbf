"""A user's prompt, and the checks that it passes before any model loads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from harness.config import SAMPLING_OPTIONS
from harness.errors import BadInput, suggest

PARAMETER_TYPES: dict[str, type] = {**SAMPLING_OPTIONS, "max_new_tokens": int}
DEFAULT_TOP_K = 50  # transformers' own default, spelt out so that every backend samples alike

_RANGES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "do_sample": (lambda value: True, "true or false"),
    "temperature": (lambda value: value > 0, "a number above 0 (for greedy decoding, leave it out)"),
    "top_k": (lambda value: value >= 0, "a whole number, 0 or more"),
    "top_p": (lambda value: 0 < value <= 1, "a number above 0 and at most 1"),
    "min_p": (lambda value: 0 <= value <= 1, "a number from 0 to 1"),
    "typical_p": (lambda value: 0 < value <= 1, "a number above 0 and at most 1"),
    "repetition_penalty": (lambda value: value > 0, "a number above 0"),
    "no_repeat_ngram_size": (lambda value: value >= 0, "a whole number, 0 or more"),
    "max_new_tokens": (lambda value: value >= 1, "a whole number, 1 or more"),
}
_ONLY_WHEN_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_ROLES = ("system", "user", "assistant", "tool")


@dataclass
class Prompt:
    """Either `text` or chat `messages`. `where` names its place in messages, as in "prompts.jsonl line 7"."""

    text: str | None = None
    messages: list[dict] | None = None
    parameters: dict = field(default_factory=dict)
    where: str = ""


def check_parameters(parameters: Any, where: str) -> dict:
    """A checked copy of generation parameters, without those that are null."""
    if parameters is None:
        return {}
    if not isinstance(parameters, Mapping):
        raise BadInput(f'{where}: parameters must be a mapping, such as {{"max_new_tokens": 32}}.')
    return {key: _check_parameter(key, value, where) for key, value in parameters.items() if value is not None}


def settle_options(parameters: dict, defaults: dict, where: str) -> dict:
    """The options that take effect. Greedy decoding drops the defaults' sampling options, and refuses others."""
    options = defaults | parameters
    if options.get("do_sample"):
        return {"top_k": DEFAULT_TOP_K} | options
    if ignored := [key for key in _ONLY_WHEN_SAMPLING if key in parameters]:
        raise BadInput(
            f"{where}: greedy decoding would ignore {' and '.join(ignored)}.\n"
            "Set do_sample to true there, or leave the option out."
        )
    return {key: value for key, value in options.items() if key not in ("do_sample", *_ONLY_WHEN_SAMPLING)}


def parse_inputs(inputs: Any, parameters: Any, where: str) -> list[Prompt]:
    """The prompts of one request, whose inputs are a text, a conversation, or a list of either."""
    checked = check_parameters(parameters, where)
    is_batch = isinstance(inputs, list) and bool(inputs) and not isinstance(inputs[0], Mapping)
    return [_parse_input(item, dict(checked), where) for item in (inputs if is_batch else [inputs])]


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _check_parameter(key: Any, value: Any, where: str) -> Any:
    if key not in PARAMETER_TYPES:
        raise BadInput(f"{where}: {key} is not a parameter that we support.\n{suggest(str(key), PARAMETER_TYPES)}")
    kind = PARAMETER_TYPES[key]
    in_range, expected = _RANGES[key]
    # Exact types, because Python counts true as a number. pandas writes 3.0 for 3 in a column that has gaps.
    is_number = type(value) in (int, float) and abs(value) < 2**63 and (kind is float or value % 1 == 0)
    if not (type(value) is bool if kind is bool else is_number and in_range(value)):
        raise BadInput(f"{where}: {key} is {value!r}.\nIt must be {expected}.")
    return kind(value)


def _parse_input(item: Any, parameters: dict, where: str) -> Prompt:
    if is_blank(item) or item == []:
        raise BadInput(f"{where}: the prompt is empty.\nFill it in, or remove the record.")
    if isinstance(item, str):
        return Prompt(text=_check_text(item, where), parameters=parameters, where=where)
    if not isinstance(item, list):
        raise BadInput(f"{where}: the prompt is {item!r:.60}.\nIt must be text, or a list of chat messages.")
    for number, message in enumerate(item, 1):
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise BadInput(f'{where}: message {number} is not of the form {{"role": "user", "content": "text"}}.')
        _check_text(message["content"], where)
    return Prompt(messages=[_standard_role(message) for message in item], parameters=parameters, where=where)


def _standard_role(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates match roles exactly, and some leave out a message whose role they do not know."""
    role = message["role"].strip().lower()
    return {**message, "role": role if role in _ROLES else message["role"]}


def _check_text(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # JSON can spell half of a surrogate pair, which no tokenizer takes
        raise BadInput(f"{where}: {text[error.start]!a} is half of a character.\nRepair or remove it.") from None
    return text
