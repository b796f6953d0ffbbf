import pytest

from harness.redaction import redact, remember_secrets


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("with hf_" + "aB3" * 11 + ".", "with ***."),
        ("https://me:hunter2@example.org/a", "https://***@example.org/a"),
        ("https://example.org/a?x=1&access_token=abc&y=2", "https://example.org/a?x=1&access_token=***&y=2"),
        ("new_tokens=32 me@example.org hf_compiled", "new_tokens=32 me@example.org hf_compiled"),
    ],
)
def test_secrets_are_masked_and_nothing_else(text, expected):
    assert redact(text) == expected


def test_a_secret_typed_as_an_override_is_masked_wherever_it_turns_up():
    remember_secrets(["+backend.api_key='opensesame'", "workload.new_tokens=12345678"])
    config = {"backend": {"token": "x", "pad_token": "<pad>"}, "log": ["said opensesame", "12345678"]}
    assert redact(config) == {"backend": {"token": "***", "pad_token": "<pad>"}, "log": ["said ***", "12345678"]}
