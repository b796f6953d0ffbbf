import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.backends.fused.formats import Matrix
from harness.backends.fused.projections import Projection
from harness.backends.hf import HF
from harness.config import Cell, Model, Placement
from harness.errors import BadInput, Unsupported
from harness.planning.plan import Planned, place
from harness.worker.inspection import describe_devices
from harness.worker.job import Batch
from harness.worker.loading import load_mapped, load_model
from harness.worker.timing import make_request
from harness.worker.world import World
from tests import plain
from tests.conftest import SMOLLM


def products(generate):
    """Each matrix product of a call, with its shapes."""
    with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profile:
        generate()
    return [(event.name, event.input_shapes) for event in profile.events() if event.name.endswith("mm")]


@pytest.mark.parametrize("way", ["pretrained", "random", "mapped"])
def test_a_batch_runs_the_products_of_plain_transformers(tiny, way):
    cell = Cell(model=Model(str(tiny()), weights="random" if way == "random" else "pretrained"), dtype="float32")
    world, ids = World(torch.device("cpu"), Path()), torch.arange(1, 13).view(3, 4)
    engine = HF().prepare((load_mapped if way == "mapped" else load_model)(cell, world), cell, world)
    request, model = make_request(Batch(ids.tolist(), 2), world.device), plain.load(tiny())
    expected = products(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2))
    assert len(expected) >= 30
    assert products(lambda: engine.generate(request, lambda: None)) == expected


def test_a_merged_head_reads_its_weights_once_for_a_whole_batch():
    head, last_tokens = Projection(Matrix(torch.ones(5, 8))), torch.ones(3, 4, 8)[:, -1:]
    assert products(lambda: head(last_tokens)) == [("aten::mm", [[3, 8], [8, 5]])]


@pytest.mark.parametrize(
    ("placement", "device"),
    [
        (Placement(), "cuda"),
        (Placement("balanced"), "cuda"),
        (Placement(max_memory={0: "1GB", "cpu": "9GB"}), "cuda"),
        (Placement(max_memory={"cpu": "9GB"}), "cpu"),
        (Placement({"model": "cpu", "lm_head": "disk"}, {0: "1GB"}), "cpu"),
    ],
)
def test_a_placement_without_a_gpu_is_never_labelled_as_one(placement, device):
    devices = dict.fromkeys(("cpu", "cuda"), describe_devices()["cpu"])
    place(plan := Planned(Cell(placement=placement), HF()), devices, None)
    assert plan.cell.device == device
    if device == "cpu":
        with pytest.raises(BadInput, match="placement names no GPU"):
            place(Planned(Cell(device="cuda", placement=placement), HF()), devices, None)


def test_a_model_that_did_not_reach_the_gpu_is_refused(tiny):
    with pytest.raises(Unsupported, match="no layer on a GPU"):
        HF().prepare(plain.load(tiny()), Cell(), World(torch.device("cuda"), Path()))


def test_half_the_layers_on_disk_give_the_same_tokens(sweep):
    row = sweep("placement.max_memory.cpu=350MB", "workload.prompt=The river", "fidelity.enabled=false").iloc[0]
    places = json.loads(row["placement"])
    on_disk = sum(place == "disk" for name, place in places.items() if ".layers." in name)
    assert 12 <= on_disk <= 18 and "cpu" in places.values()
    assert plain.token_lists(row) == plain.greedy(SMOLLM, ["The river"], 8)


@pytest.mark.parametrize("weights", ["pretrained", "random"])
def test_an_explicit_map_is_followed_in_any_dtype(sweep, tiny, weights):
    wanted = {"model.embed_tokens": "cpu", "model.layers.0": "disk", "model.layers.1": "cpu", "model.norm": "cpu"}
    wanted |= {"model.rotary_emb": "cpu", "lm_head": "disk"}
    spelt = ",".join(f"{name}:{place}" for name, place in wanted.items())
    options = (f"model.weights={weights}", "fidelity.enabled=true", "dtype=float64")
    row = sweep(f"model={tiny()}", f"placement.device_map={{{spelt}}}", *options).iloc[0]
    assert json.loads(row["placement"]) == wanted
    assert row["kl"] < 1e-6 and row["compute_dtype"] == "float64"


def test_the_mpt_handler_runs_in_8_bits_past_the_trained_window(sweep):
    small = [f"+model.config.{pair}" for pair in ("d_model=64", "n_heads=4", "n_layers=2")]
    prompts = ["Hi", "word " * 2100]
    row = sweep(
        "+experiment=mpt-handler",
        "model.weights=random",
        "model.tokenizer=EleutherAI/pythia-70m",  # GPT-NeoX's tokenizer
        *small,
        f"workload.prompt={json.dumps(prompts)}",
        "workload.batch_size=2,1",
    )
    padded, alone = (one for _, one in row.iterrows())
    config = json.loads(padded["config"])
    assert (padded["status"], padded["quant"], config["placement"]["no_split"]) == ("ok", "int8", ["MPTBlock"])
    assert list(padded["prompt_lengths"]) == [1, 2101]
    assert plain.token_lists(padded) == plain.token_lists(alone)


@pytest.mark.parametrize("scales", ["tensor", "row", "block"])
def test_an_fp8_checkpoint_is_dequantised(sweep, tiny, tmp_path, scales):
    stored, expected = (shutil.copytree(tiny(), tmp_path / name) for name in ("fp8", "expected"))
    weights = load_file(tiny() / "model.safetensors")
    quantized = dict(weights)
    for name, weight in weights.items():
        if name.endswith("proj.weight"):
            rows, columns = {"tensor": weight.shape, "row": (1, weight.shape[1]), "block": (128, 128)}[scales]
            blocks = weight.view(-1, rows, weight.shape[1] // columns, columns)
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            codes = (blocks / scale).to(torch.float8_e4m3fn)
            suffix = "_scale_inv" if scales == "block" else "_scale"
            quantized |= {name: codes.view(weight.shape), name + suffix: scale[:, 0, :, 0].contiguous()}
            weights[name] = (codes.float() * scale).view(weight.shape)
    save_file(quantized, stored / "model.safetensors", {"format": "pt"})
    save_file({"lm_head.weight": weights["lm_head.weight"] * 0}, stored / "model_stale.safetensors")
    save_file(weights, expected / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128] if scales == "block" else None}
    config = json.loads((stored / "config.json").read_text()) | {"quantization_config": settings}
    (stored / "config.json").write_text(json.dumps(config))

    row = sweep(f"model={stored}", f"fidelity.reference={expected}", "dtype=float64").iloc[0]
    assert row["kl"] < 1e-6 and any("dequantised" in text for text in row["warnings"])


def test_a_rope_override_takes_effect_however_the_checkpoint_spells_it(sweep, tiny):
    row = sweep(f"model={tiny()}", "+model.config.rope_theta=50.0", f"fidelity.reference={tiny(rope_theta=50.0)}").iloc[
        0
    ]
    assert row["kl"] < 1e-6
