"""From a loaded model to an engine: calibrate, quantise, merge, pack, and say what will really run."""

from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from harness.backends.base import Facts
from harness.backends.facts import dtype_name, read_facts
from harness.backends.fused import Fused, family, fp8_file
from harness.backends.fused.cache import CacheFormat
from harness.backends.fused.calibration import Statistics, calibrate, read_passages
from harness.backends.fused.engine import FusedEngine
from harness.backends.fused.formats import FP8, Matrix, fp8_scale, quantize
from harness.backends.fused.forward import CompiledForward, ModuleForward
from harness.backends.fused.instructions import Kernels
from harness.backends.fused.projections import Projection, merge_projections, projections, replace_linears
from harness.backends.fused.steps import PagedSteps, Steps, StockSteps
from harness.config import Cell, digest
from harness.errors import Unsupported
from harness.worker.loading import own_parameters
from harness.worker.world import World


def check(options: Fused, cell: Cell, config: PretrainedConfig) -> None:
    family.require_family(config, cell.model.trust_remote_code)
    if options.paged:
        family.require_fixed_rope(config)
    if options.compile:
        family.read_gate(config.hidden_act)
    if options.quant:
        _require_whole_groups(options, config)
    if cell.device == "cuda" and (options.paged or options.quant) and torch.cuda.get_device_capability() < (8, 0):
        raise Unsupported("fused's kernels need an Ampere GPU or a later one.\nUse backend=hf-compiled.")
    if options.calibrates:
        passages = _passages(options, cell, config)
        if options.save_fp8:
            fp8_file.check_target(Path(options.save_fp8), _origin(cell, passages))
    if options.load_fp8:
        fp8_file.check_source(Path(options.load_fp8), cell)


@torch.no_grad()
def prepare(options: Fused, model: PreTrainedModel, cell: Cell, world: World, kernels: Kernels) -> FusedEngine:
    dtype, config = getattr(torch, cell.dtype), model.config
    packs, on_cpu = options.quant or options.compile, world.device.type == "cpu"
    if options.merge and on_cpu and not packs:
        own_parameters(model)  # now, because the weights that are not merged are about to become buffers
    if options.load_fp8:
        calibration: str | None = fp8_file.calibration_id(Path(options.load_fp8))
    else:
        calibration = _convert(options, model, cell, world)
    cache_scales = model.cache_scales.tolist() if options.fp8_cache else None
    if options.merge:
        merge_projections(model)
    if packs:
        for _, projection in projections(model):
            projection.use(kernels)
        if on_cpu:
            own_parameters(model)

    steps: Steps = StockSteps(model)
    if options.paged:
        sizes = (config.num_hidden_layers, config.num_key_value_heads, family.head_dim(config), options.page_size)
        form = CacheFormat(*sizes, FP8 if options.fp8_cache else dtype, cache_scales)
        forward = CompiledForward if options.compile else ModuleForward
        steps = PagedSteps(model, kernels, form, forward, options.graph and not on_cpu)
    facts = _describe(options, model, cell, kernels, calibration)
    return FusedEngine(model, facts, steps, options.device_sampling, options.run_ahead)


def _require_whole_groups(options: Fused, config: PretrainedConfig) -> None:
    unit = options.group_size if options.quant == "int4" else 4
    for width in (config.hidden_size, config.intermediate_size, config.num_attention_heads * family.head_dim(config)):
        if width % unit:
            remedy = "backend.group_size=32" if options.quant == "int4" and width % 32 == 0 else "another format"
            raise Unsupported(f"{options.quant} takes inputs {unit} at a time, and a layer has {width}.\nTry {remedy}.")


def _passages(options: Fused, cell: Cell, config: PretrainedConfig) -> list[Tensor]:
    return read_passages(cell, options.calibration, options.calibration_field, options.calibration_tokens, config)


def _calibration_id(passages: list[Tensor]) -> str:
    return digest([passage.tolist() for passage in passages])


def _origin(cell: Cell, passages: list[Tensor]) -> fp8_file.Origin:
    return fp8_file.Origin(fp8_file.weights_id(cell), _calibration_id(passages))


def _convert(options: Fused, model: PreTrainedModel, cell: Cell, world: World) -> str | None:
    """Make every linear layer a projection. Returns a hash of the calibration tokens, if there were any."""
    passages, found = [], Statistics()
    if options.calibrates:
        passages = _passages(options, cell, model.config)
        found = calibrate(model, passages, lambda: world.phase("calibrate"))
        model.register_buffer("cache_scales", torch.tensor([list(map(fp8_scale, layer)) for layer in found.cache]))

    def convert(name: str, linear: nn.Linear) -> Projection:
        if options.quant is None:
            return Projection(Matrix(linear.weight.detach()), linear.bias)
        world.phase("quantise")
        inputs = found.inputs.get(name)
        matrix = quantize(linear.weight, options.quant, options.group_size, inputs.energy if inputs else None)
        if options.quant != "fp8" or inputs is None:
            return Projection(matrix, linear.bias)
        # FP8's error is in proportion to what it rounds, so the inputs' mean goes around it, through the bias.
        bias = torch.cat([rows.float() @ inputs.mean for rows in linear.weight.split(4096)])
        bias += 0 if linear.bias is None else linear.bias
        return Projection(matrix, bias, fp8_scale(inputs.reach), inputs.mean)

    if options.quant or options.merge:
        replace_linears(model, convert)
    if options.save_fp8 and world.rank == 0:
        fp8_file.save(model, Path(options.save_fp8), _origin(cell, passages))
    return _calibration_id(passages) if passages else None


def _describe(options: Fused, model: PreTrainedModel, cell: Cell, kernels: Kernels, calibration: str | None) -> Facts:
    embedding, on_gpu = model.get_input_embeddings().weight, model.device.type == "cuda"
    facts = read_facts(model, quant=options.quant, quantized_fraction=1.0 if options.quant else 0.0)
    tied = model.lm_head.weight.data_ptr() == embedding.data_ptr()
    facts.step_bytes = facts.weight_bytes - (0 if tied else embedding.nbytes)
    if options.quant or options.compile:
        facts.compute_dtype = kernels.arithmetic(options.quant, embedding.dtype, cell.workload.batch_size)
    if options.fp8_cache:
        facts.cache_itemsize = 1
    facts.details = {
        "kernels": kernels.name if options.paged or options.quant else "torch",
        "cache": f"{'paged ' * options.paged}{dtype_name(FP8 if options.fp8_cache else embedding.dtype)}",
        "graph": options.graph and (on_gpu or options.compile),
        "calibration": calibration,
    }
    if options.quant == "fp8" and not kernels.native_fp8:
        facts.warnings.append(
            "FP8 is emulated on this device: the fidelity is FP8's, but the speed is not FP8 hardware's"
        )
    if options.graph and not facts.details["graph"]:
        facts.warnings.append("backend.graph did nothing: on a CPU it needs backend.compile")
    if not on_gpu and not (options.device_sampling and options.run_ahead):
        facts.warnings.append("backend.device_sampling and backend.run_ahead make no difference on a CPU")
    return facts
