"""Removing secrets from whatever is stored or printed."""

import os
import re
from functools import cache
from typing import Any

MASK = "***"

_SECRET_WORDS = r"(?:token|secret|password|passwd|api_?key|access_?key|credentials?|signature)"
_SECRET_NAME = re.compile(rf"(?:^|[._-]){_SECRET_WORDS}$", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"(?:bos|eos|pad|unk|sep|cls|mask|per)_token$", re.IGNORECASE)
_SHAPES = re.compile(
    r"\b(?:hf_|api_org_|gh[pousr]_)[A-Za-z0-9]{16,}"  # tokens that announce themselves
    r"|(?<=://)[^/\s@]+(?=@)"  # a URL's user and password
    r"|(?<=Bearer )[\w.~+/=-]{16,}"
)
_QUERY = re.compile(rf"([?&][\w-]*(?:{_SECRET_WORDS}|key|sig)=)[^&\s'\"]+", re.IGNORECASE)
_typed_secrets: set[str] = set()


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _SPECIAL_TOKEN.search(name)


def remember_secrets(words: list[str]) -> None:
    """Note the values of overrides such as `+backend.token=...`, so that they are masked wherever they turn up."""
    for word in words:
        name, _, value = word.partition("=")
        if is_secret_name(name.lstrip("+~-")):
            _typed_secrets.add(value.strip("'\""))


@cache
def _environment_secrets() -> set[str]:
    return {value for name, value in os.environ.items() if is_secret_name(name)}


def redact(value: Any) -> Any:
    """A copy of a text, or of lists and dicts that hold texts, with every secret masked."""
    if isinstance(value, dict):
        return {
            key: MASK if isinstance(item, str) and is_secret_name(str(key)) else redact(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    if not isinstance(value, str):
        return value
    for secret in _typed_secrets | _environment_secrets():
        if len(secret) >= 8:  # masking "1" or "true" everywhere would wreck the text
            value = value.replace(secret, MASK)
    return _QUERY.sub(rf"\1{MASK}", _SHAPES.sub(MASK, value))
