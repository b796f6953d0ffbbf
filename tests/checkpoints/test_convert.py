import json
import mmap
import shutil
import signal
import subprocess
import sys
import time
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from harness.checkpoints import shards
from harness.checkpoints.drafting import drafted
from harness.checkpoints.reading import TIED_BY_DEFAULT
from harness.checkpoints.tensorfile import TensorWriter
from harness.cli.main import main
from tests.conftest import SMOLLM

IDS = torch.tensor([[5, 17, 300, 42, 8]])


@pytest.fixture
def convert(capsys):
    def run(*words):
        return SimpleNamespace(code=main(["convert", *map(str, words)]), err=capsys.readouterr().err)

    return run


def checkpoint(folder, tensors, config=None, files=1, **options):
    """A .bin checkpoint in transformers 4's layout."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "llama"}))
    names = (
        [f"pytorch_model-{n + 1:05}-of-{files:05}.bin" for n in range(files)] if files > 1 else ["pytorch_model.bin"]
    )
    homes = {key: names[number % files] for number, key in enumerate(tensors)}
    for name in names:
        torch.save({key: tensors[key] for key in tensors if homes[key] == name}, folder / name, **options)
    if files > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    return checkpoint(tmp_path / "source", {f"w{n}": torch.full((100, n + 1), n + 0.1) for n in range(6)}, files=2)


@pytest.mark.parametrize("name", [SMOLLM, "EleutherAI/pythia-70m", "distilbert/distilgpt2"])
def test_real_models_saved_as_bin_give_bit_identical_logits(convert, tmp_path, name):
    model = AutoModelForCausalLM.from_pretrained(name)
    source = checkpoint(tmp_path / "source", model.state_dict())
    model.config.save_pretrained(source)
    for count in (1, 2, 7):
        target = tmp_path / "target"
        assert convert(source, target, "--shards", count).code == 0
        assert len(list(target.glob("*.safetensors"))) == count
        loaded, report = AutoModelForCausalLM.from_pretrained(target, output_loading_info=True)
        assert not any(report.values())
        assert loaded.num_parameters() == model.num_parameters()  # what was tied is tied again
        assert torch.equal(loaded(IDS).logits, model(IDS).logits)
        shutil.rmtree(target)
    shutil.rmtree(source)


def test_a_cast_changes_the_weights_and_the_config_and_keeps_the_other_files(convert, tiny, tmp_path):
    source, target = shutil.copytree(tiny(), tmp_path / "source"), tmp_path / "target"
    (source / "modeling_mine.py").write_text("raise SystemExit('ran')")
    before = contents(source)
    assert convert(source, target, "--dtype", "bf16", "--max-shard-size", "1MB", "--check-load").code == 0
    assert contents(source) == before
    assert max(file.stat().st_size for file in target.glob("*.safetensors")) <= 1_000_000
    written = stored(target)
    assert all(torch.equal(written[name], tensor.bfloat16()) for name, tensor in stored(source).items())
    index = json.loads((target / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in written.values())
    assert all(name in load_file(target / file) for name, file in index["weight_map"].items())
    loaded = AutoModelForCausalLM.from_pretrained(target)
    assert (loaded.dtype, loaded.config.architectures) == (torch.bfloat16, ["LlamaForCausalLM"])
    assert AutoTokenizer.from_pretrained(target).chat_template == AutoTokenizer.from_pretrained(source).chat_template
    assert all(
        (target / name).read_bytes() == before[source / name] for name in ("modeling_mine.py", "generation_config.json")
    )


@pytest.mark.parametrize("zipped", [True, False])
def test_shared_strided_and_integer_tensors_keep_their_values(convert, tmp_path, zipped):
    whole = torch.arange(24.0).view(4, 6)
    tensors = {"whole": whole, "again": whole, "turned": whole.T, "part": whole[1:, ::2], "scalar": torch.tensor(2.5)}
    tensors |= {"mask": torch.tensor([True, False, True]), "ids": torch.arange(3).expand(2, 3), "none": torch.ones(0)}
    tensors |= {"minus": torch.tensor([-torch.inf]), "lm_head.weight": whole}
    config = {"tie_word_embeddings": False}
    source = checkpoint(tmp_path / "source", tensors, config, _use_new_zipfile_serialization=zipped)
    assert convert(source, tmp_path / "target", "--dtype=float16").code == 0
    expected = {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    torch.testing.assert_close(stored(tmp_path / "target"), expected, rtol=0, atol=0)
    assert names_in(tmp_path / "target") == ["config.json", "model.safetensors"]


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=30), st.integers(1, 30), st.integers(1, 2000))
def test_every_tensor_lands_in_one_shard(values, count, limit):
    sizes = {f"t{number}": size for number, size in enumerate(values)}
    count = min(count, len(sizes))
    even, capped = shards.balanced(sizes, count), shards.capped(sizes, limit)
    for groups in (even, capped):
        assert all(groups)
        assert sorted(name for group in groups for name in group) == sorted(sizes)
    loads = [sum(map(sizes.get, group)) for group in even]
    assert len(loads) == count
    assert max(loads) - min(loads) <= max(values) + len(values)
    assert all(len(group) == 1 or sum(map(sizes.get, group)) <= limit for group in capped)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


FIRST, SECOND = (f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2))
INDEX = "pytorch_model.bin.index.json"


@pytest.mark.parametrize(
    ("damage", "words", "message"),
    [
        (None, "--shards 7", "more than the 6 tensors"),
        (None, "--shards 0", "1 or more"),
        (None, "--max-shard-size 5", "Write it as 5GB"),
        (None, "--dtype int8", "not a known value"),
        (lambda s: (s / SECOND).unlink(), "", f"{SECOND} is missing"),
        (lambda s: [(s / name).unlink() for name in (SECOND, INDEX)], "", "has 1 of 2"),
        (lambda s: cut(s / SECOND), "", f"{SECOND} is truncated"),
        (
            lambda s: [save_file({"a": torch.ones(99)}, s / "model.safetensors"), cut(s / "model.safetensors")],
            "",
            "truncated",
        ),
        (lambda s: torch.save({"w0": Trap(s.parent / "ran")}, s / FIRST), "", "holds code"),
        (lambda s: torch.save({"model": {}, "epoch": 3}, s / FIRST), "", "not a plain state dict"),
        (lambda s: torch.save({"w0": torch.ones(1)}, s / FIRST), "", "no shard holds it"),
        (
            lambda s: checkpoint(s, {"big": torch.tensor([1.0, -7e4])}),
            "--dtype fp16",
            "big holds 7e+04, which overflows",
        ),
        (lambda s: (s / "config.json").write_text('{"quantization_config": {"a": 1}}'), "--dtype fp16", "quantised"),
        (lambda s: checkpoint(s, {"w": IDS}, {"text_config": {"quantization_config": 1}}), "--dtype fp16", "quantised"),
        (lambda s: checkpoint(s, {"w.qweight": IDS}), "--dtype bf16", "quantised"),
        (lambda s: (s / "config.json").write_text("{"), "", "config.json cannot be read"),
        (lambda s: (s / "config.json").unlink(), "", "no config.json"),
        (lambda s: (s / "tokenizer.json").symlink_to("../blobs/gone"), "", "tokenizer.json"),
        (lambda s: (s / "pytorch_model.bin").symlink_to("../blobs/gone"), "", "No such file"),
    ],
)
def test_bad_input_leaves_nothing_behind(convert, source, tmp_path, damage, words, message):
    if damage:
        damage(source)
    before = contents(source)
    done = convert(source, tmp_path / "target", *words.split())
    assert (done.code, message in done.err) == (2, True), done.err
    assert names_in(tmp_path) == ["source"]
    assert contents(source) == before


def test_the_target_must_be_new_or_empty_and_outside_the_source(convert, source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "empty").mkdir(0o700)
    assert convert(source, tmp_path / "empty").code == 0
    assert (tmp_path / "empty").stat().st_mode & 0o777 == 0o700
    left = shutil.copytree(source, tmp_path / ".killed.partial" / "content")
    before = contents(tmp_path)
    assert "would remove" in convert(left, tmp_path / "killed").err
    refusals = {source: "is the source", tmp_path / "link": "is the source", source / "new": "lies within"}
    for target, message in (refusals | {tmp_path / "empty": "not an empty folder"}).items():
        assert message in convert(source, target).err
    assert contents(tmp_path) == before
    with drafted(tmp_path / "busy"):
        assert "Another conversion" in convert(source, tmp_path / "busy").err


@pytest.mark.parametrize(
    ("config", "kept"),
    [
        ({"model_type": "llama"}, True),
        ({"model_type": "llama", "tie_word_embeddings": True}, False),
        ({"model_type": "gpt2"}, False),
        ({"model_type": "mine", "tie_word_embeddings": True, "auto_map": {}}, True),
    ],
)
def test_a_shared_head_is_left_out_only_if_transformers_will_tie_it_again(convert, tmp_path, config, kept):
    tensors = dict.fromkeys(["embedding", "lm_head.weight"], torch.ones(2, 2))
    assert convert(checkpoint(tmp_path / "source", tensors, config), tmp_path / "target").code == 0
    assert ("lm_head.weight" in stored(tmp_path / "target")) == kept


def test_transformers_ties_the_families_that_we_take_as_tied():
    assert all(AutoConfig.for_model(family).tie_word_embeddings for family in TIED_BY_DEFAULT)


def test_a_stray_safetensors_file_is_not_taken_for_the_weights(convert, source, tmp_path):
    save_file({"head": torch.ones(1)}, source / "model_head.safetensors")
    assert convert(source, tmp_path / "target").code == 0
    assert sorted(stored(tmp_path / "target")) == [f"w{n}" for n in range(6)]


def test_the_index_may_give_a_shard_any_name_and_the_config_names_no_old_file(convert, source, tmp_path):
    (source / SECOND).rename(source / "extra.bin")
    (source / INDEX).write_text((source / INDEX).read_text().replace(SECOND, "extra.bin"))
    (source / "config.json").write_text(json.dumps({"transformers_weights": INDEX}))
    assert convert(source, tmp_path / "target").code == 0
    assert len(stored(tmp_path / "target")) == 6
    assert json.loads((tmp_path / "target" / "config.json").read_text()) == {}


@pytest.mark.parametrize("online", [True, False])
def test_a_hub_model_brings_its_licence_and_templates(convert, source, tmp_path, monkeypatch, online):
    snapshot, extras = tmp_path / "snapshot", ["LICENSE", "README.md", "additional_chat_templates/tools.jinja"]
    for name in extras:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)

    def download(_, revision, allow_patterns, ignore_patterns):
        for blob in contents(source):
            name = str(blob.relative_to(source))
            if any(fnmatch(name, p) for p in allow_patterns) and not any(fnmatch(name, p) for p in ignore_patterns):
                if name in extras and not online:
                    raise OSError("offline")
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                (snapshot / name).symlink_to(blob)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    done = convert("org/name", tmp_path / "target")
    assert (done.code, "could not be fetched" in done.err) == (0, not online)
    assert [(tmp_path / "target" / name).is_file() for name in extras] == [online] * 3
    assert not any(path.is_symlink() for path in (tmp_path / "target").rglob("*"))


def test_an_interruption_does_not_wait_for_a_large_tensor(convert, tmp_path, monkeypatch):
    fill, pieces = TensorWriter.fill, []

    def fill_slowly(writer, name, *piece):
        if name == "small":
            raise KeyboardInterrupt
        pieces.append(fill(writer, name, *piece))
        time.sleep(0.1)

    monkeypatch.setattr(TensorWriter, "fill", fill_slowly)
    source = checkpoint(tmp_path / "source", {"large": torch.ones(1).expand(40 * 2**21), "small": torch.ones(1)})
    assert convert(source, tmp_path / "target").code == 130
    assert len(pieces) < 40
    assert names_in(tmp_path) == ["source"]


def test_a_tensor_of_many_pieces_keeps_its_order(convert, tmp_path):
    tensors = {"wide": torch.randn(3, 2**20 + 7), "turned": torch.randn(2**10, 2**11 + 3).T}
    assert convert(checkpoint(tmp_path / "source", tensors), tmp_path / "target", "--dtype=bf16").code == 0
    expected = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    torch.testing.assert_close(stored(tmp_path / "target"), expected, rtol=0, atol=0)


def test_too_little_disk_is_refused(convert, tmp_path):
    huge = torch.ones(1).expand(shutil.disk_usage(tmp_path).total)
    assert "GB free" in convert(checkpoint(tmp_path / "source", {"huge": huge}), tmp_path / "target").err


def test_check_load_notices_a_missing_weight(convert, tiny, tmp_path):
    weights = {name: tensor for name, tensor in stored(tiny()).items() if name != "model.norm.weight"}
    source = checkpoint(tmp_path / "source", weights, json.loads((tiny() / "config.json").read_text()))
    assert "no model.norm.weight" in convert(source, tmp_path / "target", "--check-load").err
    assert not (tmp_path / "target").exists()


def test_check_load_names_a_weight_of_the_wrong_shape(convert, tiny, tmp_path):
    weights = stored(tiny()) | {"model.norm.weight": torch.ones(3)}
    source = checkpoint(tmp_path / "source", weights, json.loads((tiny() / "config.json").read_text()))
    assert "model.norm.weight does not have the shape" in convert(source, tmp_path / "target", "--check-load").err


def test_check_load_keeps_the_architecture_when_there_is_no_code_to_trust(convert, tiny, tmp_path):
    weights = {name: tensor for name, tensor in stored(tiny()).items() if name != "lm_head.weight"}
    config = json.loads((tiny() / "config.json").read_text()) | {"architectures": ["LlamaModel"]}
    source = checkpoint(tmp_path / "source", weights, config)
    assert convert(source, tmp_path / "target", "--check-load", "--trust-remote-code").code == 0


@pytest.mark.parametrize("offset", [-1, -(2**23) - 13])
def test_one_wrong_bit_on_disk_keeps_the_target_from_appearing(convert, tmp_path, monkeypatch, offset):
    fill = TensorWriter.fill

    def fill_badly(writer, *piece):
        fill(writer, *piece)
        with writer.draft.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            content[offset] |= 64

    monkeypatch.setattr(TensorWriter, "fill", fill_badly)
    done = convert(checkpoint(tmp_path / "source", {"w": torch.zeros(2**22 + 5)}), tmp_path / "target")
    assert (done.code, "did not read back" in done.err) == (1, True)
    assert names_in(tmp_path) == ["source"]


def test_a_killed_run_leaves_no_target_and_the_next_cleans_up(convert, tmp_path):
    source = checkpoint(tmp_path / "source", {f"w{n}": torch.ones(1).expand(2**22) for n in range(100)})
    target = tmp_path / "target"
    with subprocess.Popen([sys.executable, "-m", "harness", "convert", source, target]) as process:
        while process.poll() is None and not list(tmp_path.glob(".target.partial/*/*.partial")):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not target.exists()
    assert convert(checkpoint(source, {"w": torch.ones(1)}), target).code == 0
    assert names_in(tmp_path) == ["source", "target"]
    assert names_in(target) == ["config.json", "model.safetensors"]
