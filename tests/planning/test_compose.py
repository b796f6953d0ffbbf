import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.errors import BadInput
from harness.planning.compose import Composer
from harness.planning.schedule import take_part
from harness.planning.validation import check_output, normalize


def cells(*overrides, multirun=True, config_dirs=()):
    found = Composer(config_dirs).expand(overrides, multirun)
    for cell in found:
        normalize(cell, None)
    return found


def test_a_sweep_is_the_product_in_hydras_order():
    found = cells("backend=hf,bigdl", "workload.batch_size=range(1,3)", "dtype=bf16")
    assert [(c.backend["name"], c.backend["quant"], c.workload.batch_size, c.dtype) for c in found] == [
        ("hf", None, 1, "bfloat16"),
        ("hf", None, 2, "bfloat16"),
        ("bigdl", "sym_int4", 1, "bfloat16"),
        ("bigdl", "sym_int4", 2, "bfloat16"),
    ]
    assert [cell.backend["name"] for cell in cells("backend=glob(hf-*,exclude=*4)")] == ["hf-compiled", "hf-int8"]


def test_swept_values_do_not_leak_into_the_next_cell():
    first, second = cells("model.config={a:1},{b:2}")
    assert (first.model.config, second.model.config) == ({"a": 1}, {"b": 2})


def test_every_shipped_preset_composes():
    composer = Composer()
    for group in ("backend", "model", "workload", "capture", "experiment"):
        assert len(cells(f"{group}=glob(*)")) >= len(composer.options(group)) > 2


def test_an_experiment_sweeps_and_the_command_line_wins():
    assert [(c.backend["name"], c.ranks) for c in cells("+experiment=rank-scaling", "ranks=2", multirun=False)] == [
        ("hf", 2),
        ("deepspeed", 2),
    ]


@pytest.mark.parametrize("name", ["model=org/other", "model.name=org/other"])
def test_a_new_name_drops_what_the_preset_said(name):
    model = cells("+experiment=mpt-handler", name, "model.weights=random", "+model.config.n_layers=2")[0].model
    assert (model.name, model.tokenizer, model.shape, model.config) == ("org/other", None, {}, {"n_layers": 2})


def test_a_users_folder_adds_presets_even_with_a_bom_and_crlf(tmp_path):
    (tmp_path / "workload").mkdir()
    (tmp_path / "workload" / "mine.yaml").write_bytes("\ufeffbatch_size: 3\r\n\r\nprompt: é\r\n".encode())
    workload = cells("workload=mine", config_dirs=[tmp_path])[0].workload
    assert (workload.batch_size, workload.prompt) == (3, "é")


@pytest.mark.parametrize("multirun", [False, True])
@pytest.mark.parametrize(
    "text",
    ['Say "hi", then $(stop)', "${oc.env:HOME}", "${", "it's\nhere", "[INST] a [/INST]", '"No," she said', "12", "???"],
)
def test_a_prompt_stays_text(text, multirun):
    (cell,) = cells(f"workload.prompt={text}", f"label={text}", multirun=multirun)
    assert cell.workload.prompt == cell.label == text


def test_names_that_look_like_numbers_stay_as_typed():
    found = cells("model.revision=2.10", "output=2027_01", "label=1.10,1.20")
    assert [(c.model.revision, c.output, c.label) for c in found] == [
        ("2.10", "2027_01", tag) for tag in ("1.10", "1.20")
    ]


def test_hydras_quoting_still_makes_lists_and_sweeps_of_prompts():
    assert cells("workload.prompt=['a, b','${c}']")[0].workload.prompt == ["a, b", "${c}"]
    assert [cell.workload.prompt for cell in cells("workload.prompt='a b','${c}'")] == ["a b", "${c}"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("workload.batchsize=2", "Did you mean workload.batch_size"),
        ("+batch_size=2", "Did you mean workload.batch_size"),
        ("backend=bigdll", "Did you mean bigdl"),
        ("backend.atention=eager", "Did you mean attention"),
        ("backend.compile=maybe", "backend.compile"),
        ("dtype=bfloat", "Did you mean bfloat16"),
        ("workload.new_tokens=0", "at least 1"),
        ("workload.batch_size=two", "workload.batch_size"),
        ("ranks=0", "at least 1"),
        ("timeout_s=nan", "out of range"),
        ("workload.generate.temprature=1", "Did you mean temperature"),
        ("workload.generate.temperature=0.5", "greedy decoding would ignore"),
        ("backend=glob(x*)", "expands to nothing"),
        ("seed=range(0,10001)", "10,000 cells"),
        ("seed=range(0,1000000000000)", "10,000 cells"),
        ("python=/no/such/python", "not a program"),
        ("placement.max_memory.cpu=lots", "no size"),
        ("seed=range(1,5,0)", "cannot be expanded"),
        ("output=~no-such-user/table", "does not exist"),
        ("dtype=int8", "Choose a backend"),
        ("backend.quant=sym_int8", "Add backend=bigdl"),
        ("+experiment=mine", "--config-dir"),
        ("bigdl", "not an override"),
    ],
)
def test_a_mistake_names_its_cause(override, message):
    with pytest.raises(BadInput, match=message) as caught:
        cells(override)
    assert len(str(caught.value).splitlines()) <= 3


def test_several_values_need_multirun_and_ranks_must_match_the_runner():
    with pytest.raises(BadInput, match="Add -m"):
        cells("backend=hf,bigdl", multirun=False)
    with pytest.raises(BadInput, match="contradicts the runner"):
        normalize(cells("ranks=2")[0], runner_ranks=4)


def test_an_output_that_could_not_be_a_table_is_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    for output, message in ((tmp_path / "notes.txt" / "table", "cannot be written"), (tmp_path, "holds notes.txt")):
        with pytest.raises(BadInput, match=message):
            check_output(str(output))


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.integers(1, 14))
def test_parts_are_even_and_cover_the_sweep_once(count):
    whole = cells("workload.batch_size=1,2,3", "dtype=fp32,bf16", "seed=1,2")
    parts = [take_part(whole, f"{index}/{count}") for index in range(1, count + 1)]
    assert sorted(id(cell) for part in parts for cell in part) == sorted(map(id, whole))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
