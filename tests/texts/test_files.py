import csv
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.errors import BadInput
from harness.texts.files import MAX_PROMPTS, read_prompts
from harness.texts.prompts import check_parameters

TEXTS = ['Say "hi", then ${oc.env:HOME} and $(date)', "Café déjà vu, 你好; مرحبا", " NA ", "null", "007"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


def save(path, texts, field="prompt"):
    records = [{"id": index, field: text} for index, text in enumerate(texts)]
    kind = path.suffix.lower()
    if kind == ".parquet":
        pd.DataFrame(records).to_parquet(path)
    elif kind == ".csv":
        pd.DataFrame(records).to_csv(path, index=False)
    elif kind == ".json":
        path.write_text(json.dumps(records, indent=1, ensure_ascii=False))
    else:
        lines = texts if kind == ".txt" else [json.dumps(record, ensure_ascii=False) for record in records]
        path.write_text("\n".join(lines) + "\n")
    return path


def texts_of(source, field=None):
    return [prompt.text for prompt in read_prompts(str(source), field)]


@pytest.mark.parametrize("suffix", [".txt", ".jsonl", ".json", ".csv", ".parquet"])
def test_an_upper_case_extension_and_header_give_the_same_prompts(tmp_path, suffix):
    assert texts_of(save(tmp_path / f"P{suffix.upper()}", TEXTS, "PROMPT")) == TEXTS


@pytest.mark.parametrize("suffix", [".txt", ".jsonl", ".json", ".csv"])
def test_crlf_a_bom_and_blank_lines_give_the_same_prompts(tmp_path, suffix):
    path = save(tmp_path / f"p{suffix}", TEXTS)
    path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert texts_of(path) == TEXTS


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    texts=st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r")).filter(str.strip), min_size=1),
    suffix=st.sampled_from([".jsonl", ".json", ".csv", ".parquet"]),
)
def test_any_text_arrives_unchanged(tmp_path_factory, texts, suffix):
    assert texts_of(save(tmp_path_factory.mktemp("texts") / f"p{suffix}", texts)) == texts


def test_a_text_file_breaks_only_at_newlines(tmp_path):
    assert texts_of(save(tmp_path / "p.txt", ["a\x0cb\u2028c", "d"])) == ["a\x0cb\u2028c", "d"]


@pytest.mark.parametrize("content", ["id;prompt\n1;a, b\n", "id\tprompt\n1\ta, b\n", 'id, prompt\n1, "a, b"\n,\n'])
def test_a_csv_header_decides_the_separator(tmp_path, content):
    (tmp_path / "p.csv").write_text(content)
    assert texts_of(tmp_path / "p.csv") == ["a, b"]


@pytest.mark.parametrize("content", ['prompt\n"a, b"\nc; d\n', 'prompt\na, b\n"c; d"\n'])
def test_one_column_reads_the_same_from_a_spreadsheet_of_any_locale(tmp_path, content):
    (tmp_path / "p.csv").write_text(content)
    assert texts_of(tmp_path / "p.csv") == ["a, b", "c; d"]


def test_blank_cells_and_unused_columns_make_no_difference(tmp_path):
    (tmp_path / "p.csv").write_text("prompt,text,parameters\na, , \n")
    (tmp_path / "q.csv").write_text("question,messages\na,not JSON\n")
    assert texts_of(tmp_path / "p.csv") == texts_of(tmp_path / "q.csv", "question") == ["a"]


def test_parquet_skips_a_blank_row_but_not_one_that_lacks_its_prompt(tmp_path):
    pd.DataFrame({"id": [1, None, 3], "prompt": ["a", None, None]}).to_parquet(tmp_path / "p.parquet")
    with pytest.raises(BadInput, match="row 3: the prompt is empty"):
        texts_of(tmp_path / "p.parquet")


def test_the_case_of_a_role_makes_no_difference(tmp_path):
    (tmp_path / "p.json").write_text(json.dumps([message | {"role": message["role"].title()} for message in CHAT]))
    assert read_prompts(str(tmp_path / "p.json"))[0].messages == CHAT


def test_requests_and_chats_keep_their_parameters_and_lines(tmp_path):
    records = [{"inputs": ["a", "b"], "parameters": {"max_new_tokens": 3}}, {"messages": CHAT}, "bare", CHAT]
    (tmp_path / "r.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    assert [(p.text, p.messages, p.parameters, p.where) for p in read_prompts(str(tmp_path / "r.jsonl"))] == [
        ("a", None, {"max_new_tokens": 3}, "r.jsonl line 1"),
        ("b", None, {"max_new_tokens": 3}, "r.jsonl line 1"),
        (None, CHAT, {}, "r.jsonl line 3"),
        ("bare", None, {}, "r.jsonl line 5"),
        (None, CHAT, {}, "r.jsonl line 7"),
    ]


def test_tables_hold_requests_too(tmp_path):
    records = [{"inputs": "a", "parameters": {"max_new_tokens": 3}}, {"messages": CHAT}]
    pd.DataFrame(records).to_parquet(tmp_path / "r.parquet")
    with (tmp_path / "r.csv").open("w") as file:
        rows = [["inputs", "parameters", "messages"], ["a", '{"max_new_tokens": 3}', ""], ["", "", json.dumps(CHAT)]]
        csv.writer(file).writerows(rows)
    for name in ("r.parquet", "r.csv"):
        first, second = read_prompts(str(tmp_path / name))
        assert (first.text, first.parameters, second.messages) == ("a", {"max_new_tokens": 3}, CHAT)


def test_the_field_can_be_chosen(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"text": "no", "Question": "yes"}')
    assert texts_of(tmp_path / "p.jsonl", "question") == ["yes"]
    with pytest.raises(BadInput, match="Did you mean Question"):
        texts_of(tmp_path / "p.jsonl", "questoin")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", b'"a"\n\n{"prompt": "b",}', "p.jsonl line 3 is not valid JSON"),
        ("p.jsonl", b'"a"\n{"prompt": 7}', "line 2: the prompt is 7"),
        ("p.jsonl", b'{"id": 1, "prompt": ""}', "line 1: the prompt is empty"),
        ("p.jsonl", b'{"prompt": "a", "text": "b"}', "could be prompt or text"),
        ("p.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: message 1"),
        ("p.jsonl", b'{"inputs": "a", "parameters": {"top_kk": 1}}', "(?s)line 1: top_kk.*Did you mean top_k"),
        ("p.jsonl", b'"\\ud83d"', "half of a character"),
        ("p.json", b'["a",\n"b"\n"c"]', "p.json line 3"),
        ("p.json", b'["a", {"prompt": null, "id": 2}]', "record 2"),
        ("p.csv", b'id,prompt\n1,"two\nlines"\n2,hello, world\n', "line 4 has 3 cells"),
        ("p.csv", b"id;question\n1;a\n", "only 'id', 'question'"),
        ("p.csv", b"prompt,parameters\na,{'top_k': 1}\n", "(?s)line 2 is not valid JSON.*column parameters"),
        ("p.csv", b'prompt\n"never closed\nnext\n', "line 2 is not valid CSV"),
        ("p.csv", b"Tell me a story\nAnd another\n", "first line must be its header"),
        ("p.csv", b"prompt,prompt\na,b\n", "could be prompt or prompt"),
        ("p.txt", "fine\ncafé".encode("latin-1"), "line 2 is not UTF-8"),
        ("p.txt", "hello".encode("utf-16"), "not UTF-8"),
        ("p.txt", b"\n \n", "no prompts"),
        ("p.parquet", b"text", "not a readable parquet file"),
        ("p.xlsx", b"PK", "not a kind of file"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=message):
        read_prompts(str(tmp_path / name))


def test_a_missing_file_is_not_taken_for_a_dataset():
    with pytest.raises(BadInput, match="does not exist"):
        read_prompts("data/prompts.jsonl")


def test_the_limit_is_read_and_one_more_is_refused(tmp_path):
    assert len(texts_of(save(tmp_path / "p.txt", ["a"] * MAX_PROMPTS))) == MAX_PROMPTS >= 100_000
    for suffix in (".txt", ".parquet"):
        with pytest.raises(BadInput, match="the limit"):
            texts_of(save(tmp_path / f"p{suffix}", ["a"] * (MAX_PROMPTS + 1)))


@pytest.mark.parametrize(
    "parameters",
    [
        {"do_sample": True, "temperature": 0},
        {"do_sample": True, "top_p": float("nan")},
        {"do_sample": "yes"},
        {"max_new_tokens": True},
        {"max_new_tokens": 2.5},
        {"max_new_tokens": 0},
        {"num_beams": 2},
        [1],
    ],
)
def test_parameters_that_would_be_misread_are_refused(parameters):
    with pytest.raises(BadInput, match=r"^here: "):
        check_parameters(parameters, "here")


def test_parameters_take_their_declared_types():
    checked = check_parameters({"repetition_penalty": 2, "max_new_tokens": 3.0, "top_k": None}, "here")
    assert repr(checked) == "{'repetition_penalty': 2.0, 'max_new_tokens': 3}"


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "set" / "main").mkdir(parents=True)
    shards = {"train-00000-of-00002": ["a"], "train-00001-of-00002": ["b"], "test-00000-of-00001": ["c"]}
    for name, texts in shards.items():
        save(tmp_path / "set" / "main" / f"{name}.parquet", texts, "question")
    return tmp_path / "set"


def test_a_dataset_with_several_splits_needs_one_named(dataset):
    assert texts_of(f"{dataset}:train", "question") == ["a", "b"]
    with pytest.raises(BadInput, match=r"(?s)several splits.*main/test.*main/train"):
        texts_of(dataset, "question")


@pytest.fixture
def hub(dataset, tmp_path, monkeypatch):
    """A local stand-in for the hub, which huggingface_hub's real client talks to."""
    from huggingface_hub import constants, hf_api

    commit, asked = "c" * 40, []
    files = {file.relative_to(dataset).as_posix(): file.read_bytes() for file in dataset.rglob("*.parquet")}
    siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
    pages = {f"/datasets/org/set/resolve/{commit}/{name}": content for name, content in files.items()}
    pages["/api/datasets/org/set"] = json.dumps({"id": "org/set", "sha": commit, "siblings": siblings}).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            asked.append(path)
            self.send_response(200 if path in pages else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hash(path):x}"')
            self.send_header("Content-Length", str(len(pages.get(path, b""))))
            self.end_headers()
            return pages.get(path, b"")

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield asked
        server.shutdown()


def test_only_the_named_split_of_a_hub_dataset_is_fetched(hub):
    assert texts_of("org/set:main/train", "question") == ["a", "b"]
    assert not [path for path in hub if "test-" in path]
    with pytest.raises(BadInput, match="could not be fetched as a hub dataset"):
        texts_of("org/absent")
