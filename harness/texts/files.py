"""Reading prompts from the user's files."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from harness.errors import BadInput, suggest
from harness.texts.datasets import dataset_files, require_small
from harness.texts.prompts import Prompt, is_blank, parse_inputs

MAX_PROMPTS = 200_000
MAX_BYTES = 500_000_000
USUAL_FIELDS = ("inputs", "prompt", "text", "messages")
_NO_SEPARATOR = "\x1f"  # csv insists on one

Records = Iterator[tuple[str, Any]]  # each with its place in the file, such as "line 7"


def read_prompts(source: str, field: str | None = None) -> list[Prompt]:
    """Every prompt of a file, or of one split of a dataset, in order."""
    path = Path(source).expanduser()
    prompts: list[Prompt] = []
    try:
        is_file = path.exists() and not path.is_dir()
        files = [path] if is_file else dataset_files(source, _READERS, MAX_BYTES)
        require_small(source, sum(file.stat().st_size for file in files), MAX_BYTES)
        for file in files:
            if file.suffix.lower() not in _READERS:
                raise BadInput(f"{file.name} is not a kind of file that we read.\nUse {', '.join(_READERS)}.")
            for place, record in _READERS[file.suffix.lower()](file, field):
                prompts += _parse_record(record, field, f"{file.name} {place}")
                _require_few(source, len(prompts))
    except OSError as error:
        raise BadInput(f"{source} cannot be read: {error.strerror or error}.") from None
    if not prompts:
        raise BadInput(f"{source} holds no prompts.")
    return prompts


def _require_few(name: str, count: int) -> None:
    if count > MAX_PROMPTS:
        raise BadInput(f"{name} holds more than {MAX_PROMPTS:,} prompts, which is the limit.\nUse a sample.")


def _parse_record(record: Any, field: str | None, where: str) -> list[Prompt]:
    if not isinstance(record, dict):
        if field:
            raise BadInput(f"{where} has no fields, so it has no {field}.\nLeave the field out.")
        return parse_inputs(record, None, where)
    if not (filled := _filled(record)):
        return []  # a table's blank line
    key = _choose_field(filled if _find_fields(filled, field) else record, field, where)
    parameters = next((record[name] for name in _find_fields(filled, "parameters")), None)
    return parse_inputs(record[key], parameters, where)


def _filled(record: dict[str, Any]) -> list[str]:
    """Tables give every record every column, blank for those that it lacks."""
    return [key for key, value in record.items() if not is_blank(value)]


def _find_fields(keys: Iterable[str], field: str | None) -> list[str]:
    keys = list(keys)
    wanted = [field.strip().casefold()] if field else USUAL_FIELDS
    return [key for key in keys if key == field] or [key for key in keys if key.strip().casefold() in wanted]


def _choose_field(keys: Iterable[str], field: str | None, where: str, advice: str = "") -> str:
    keys = list(keys)
    found = _find_fields(keys, field)
    if len(found) > 1:
        raise BadInput(f"{where}: the prompt could be {' or '.join(found)}.\nChoose one with workload.field.")
    if found:
        return found[0]
    if field:
        raise BadInput(f"{where} has no field {field}.\n{suggest(field, keys)}{advice}")
    raise BadInput(
        f"{where} has none of the fields {', '.join(USUAL_FIELDS)}, only {', '.join(map(repr, keys)):.200}.\n"
        f"Name the prompt's field with workload.field.{advice}"
    )


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path.name} line {line} is not UTF-8 text.\nSave the file as UTF-8.") from None


def _parse_json(text: str, name: str, advice: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{name} line {first_line + error.lineno - 1} is not valid JSON: {error.msg} (column {error.colno}).\n"
            + advice
        ) from None
    except (RecursionError, ValueError):
        raise BadInput(f"{name} line {first_line} holds JSON that is too deep, or too long a number.") from None


def _lines(path: Path) -> list[tuple[int, str]]:
    # Not splitlines(), which also breaks at form feeds and Unicode's separators.
    lines = [(number, line) for number, line in enumerate(_read_text(path).split("\n"), 1) if line.strip()]
    _require_few(path.name, len(lines))
    return lines


def _read_txt(path: Path, field: str | None) -> Records:
    return ((f"line {number}", line) for number, line in _lines(path))


def _read_jsonl(path: Path, field: str | None) -> Records:
    advice = "A .jsonl file holds one whole record a line. One list of records belongs in a .json file."
    return ((f"line {number}", _parse_json(line, path.name, advice, number)) for number, line in _lines(path))


def _read_json(path: Path, field: str | None) -> Records:
    advice = "A .json file holds one list of records. One record a line belongs in a .jsonl file."
    content = _parse_json(_read_text(path), path.name, advice)
    is_list = isinstance(content, list) and not any(isinstance(item, dict) and "role" in item for item in content[:1])
    return ((f"record {number}", record) for number, record in enumerate(content if is_list else [content], 1))


def _read_csv(path: Path, field: str | None) -> Records:
    text = _read_text(path)
    # Spreadsheets separate by locale. The right separator is the one that finds the prompt's column in the header.
    headers = {mark: next(_csv_rows(text, path, delimiter=mark), (1, []))[1] for mark in ",;\t|"}
    separator = max(headers, key=lambda mark: (bool(_find_fields(headers[mark], field)), len(headers[mark])))
    spaced = any(name.startswith(" ") for name in headers[separator][1:])  # typed by hand, as in "id, prompt"
    if len(headers[separator]) == 1:  # it shows no separator, and a spreadsheet quotes only its own
        separator = _NO_SEPARATOR
    rows = _csv_rows(text, path, delimiter=separator, skipinitialspace=spaced, strict=True)
    line, header = next(rows, (1, []))
    if not header:
        return
    found = _find_fields(header, field)
    if not found or len(set(found)) < len(found):  # otherwise each record decides, by which cell it fills
        _choose_field(header, field, f"{path.name} line {line}", " A CSV file's first line must be its header.")
    structured = _find_fields(header, "parameters") + _find_fields(found, "messages")
    advice = f'The column {" or ".join(structured)} holds JSON, with "double quotes", true, false and null.'
    for line, cells in rows:
        if len(cells) > len(header):
            raise BadInput(
                f"{path.name} line {line} has {len(cells)} cells, and the header has {len(header)}.\n"
                f'Put a prompt that holds {separator!r} in "double quotes".'
            )
        record = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
        parsed = {key: _parse_json(record[key], path.name, advice, line) for key in structured if record[key].strip()}
        yield f"line {line}", record | parsed


def _csv_rows(text: str, path: Path, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line that it starts on."""
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader((found[0] for found in re.finditer(".*\n?", text)), **dialect)  # StringIO would copy it
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise BadInput(
            f"{path.name} line {line} is not valid CSV: a cell that starts with a quote does not end with one.\n"
            'Put a prompt that holds quotes in "double quotes", and double each quote within it.'
        ) from None


def _read_parquet(path: Path, field: str | None) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            _require_few(path.name, file.metadata.num_rows)
            names = file.schema_arrow.names
            if not _find_fields(names, field):
                _choose_field(names, field, path.name)
            records = file.read(_find_fields(names, field) + _find_fields(names, "parameters")).to_pylist()
            # Only the other columns tell a blank row from a record that lacks its prompt.
            if blank := [index for index, record in enumerate(records) if not _filled(record)]:
                for index, whole in zip(blank, file.read().take(blank).to_pylist(), strict=True):
                    records[index] = whole
    except pa.ArrowException as error:
        raise BadInput(f"{path.name} is not a readable parquet file: {error}") from None
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


_READERS: dict[str, Callable[[Path, str | None], Records]] = {
    ".txt": _read_txt,
    ".jsonl": _read_jsonl,
    ".json": _read_json,
    ".csv": _read_csv,
    ".parquet": _read_parquet,
}
