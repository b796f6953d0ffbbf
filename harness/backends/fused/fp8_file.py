"""FP8 weights and scales as one safetensors file, which later releases must still open.

Version 1 holds, under transformers' own names:

- for each linear layer, `weight` (float8_e4m3fn), and in float32 `weight_scale` and `bias` (one for each output),
  `input_shift` (one for each input) and `input_scale` (one number). The layer computes
  weight × fp8((input − input_shift) / input_scale) × input_scale × weight_scale + bias;
- the embedding and the norms, in the dtype of the run that wrote them;
- `cache_scales`, float32 [layers, 2], for keys and values.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from harness.backends.fused.formats import FP8, Matrix
from harness.backends.fused.projections import Projection, linear_names, projections, replace_linears
from harness.checkpoints.sources import content_id, locate
from harness.checkpoints.tensorfile import TensorReader, TensorWriter, entry_bytes, require_disk
from harness.checkpoints.weightfiles import find_weights
from harness.config import Cell, digest
from harness.errors import BadInput
from harness.worker.loading import skeleton

VERSION_KEY, VERSION = "harness_fp8_version", 1


@dataclass(frozen=True)
class Origin:
    """What a file was made from, as hashes."""

    weights: str
    calibration: str


def weights_id(cell: Cell) -> str:
    if cell.model.weights == "random":
        return f"random-{cell.seed}"
    folder = locate(cell.model.name, None if Path(cell.model.name).is_dir() else cell.model.revision)
    return digest([content_id(file) for file in find_weights(folder)])


def check_target(path: Path, origin: Origin) -> None:
    """Only a file that this very run would write again may be replaced, as a second round does."""
    path = path.expanduser()
    if path.suffix != ".safetensors":
        raise BadInput(f"backend.save_fp8={path} does not end in .safetensors.\nName the file to write.")
    if not (parent := next(folder for folder in path.absolute().parents if folder.exists())).is_dir():
        raise BadInput(f"{parent} is a file, so {path} cannot be made.\nName another path.")
    try:
        same = not path.exists() or _origin(_open(path)) == origin
    except BadInput:
        same = False
    if not same:
        raise BadInput(
            f"{path} exists, and was not made from these weights and this calibration.\n"
            "Name another file with backend.save_fp8, or remove that one."
        )


def save(model: PreTrainedModel, path: Path, origin: Origin) -> None:
    """The model's linear layers must be FP8 projections, not yet merged or packed."""
    check_target(path, origin)
    path, tensors = path.expanduser(), model.state_dict()
    tensors |= {f"{name}.input_scale": torch.tensor(layer.input_scale) for name, layer in projections(model)}
    require_disk(path.parent, sum(tensor.nbytes for tensor in tensors.values()), str(path), "Name another disk.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TensorWriter(path, 256 + sum(entry_bytes(name, 2) for name in tensors)) as writer:
            for name, tensor in tensors.items():
                writer.add(name, tensor)
            writer.finish({VERSION_KEY: str(VERSION), **vars(origin)})
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}.\nName another path.") from error


def check_source(path: Path, cell: Cell) -> None:
    file = _open(path)
    if _origin(file).weights != weights_id(cell):
        raise BadInput(
            f"{path} was made from other weights than this model's.\nName the model that it was made from, "
            "or make a new file with backend.save_fp8."
        )
    for name, shape, is_fp8 in _expected(skeleton(cell)):
        if name not in file or file.shape(name) != shape or (file.dtype(name) == FP8) != is_fp8:
            raise BadInput(
                f"{path} has no {name} of the shape {list(shape)} and the type that this model needs.\n"
                "Use the model.config that it was made with, or make a new file with backend.save_fp8."
            )


def load(path: Path, cell: Cell, device: torch.device) -> PreTrainedModel:
    """Tensors go one at a time into a model with no memory of its own."""
    check_source(path, cell)
    file, model, dtype = _open(path), skeleton(cell), getattr(torch, cell.dtype)

    def read(name: str) -> Tensor:
        return file.read(name).view(file.shape(name)).to(device)

    def read_projection(name: str, linear: nn.Linear) -> Projection:
        matrix = Matrix(read(f"{name}.weight"), read(f"{name}.weight_scale").float(), "fp8")
        bias, scale, shift = (read(f"{name}.{part}").float() for part in ("bias", "input_scale", "input_shift"))
        return Projection(matrix, bias, scale.item(), shift)

    replace_linears(model, read_projection)
    rest = {name: read(name).to(dtype) for name, _ in model.named_parameters()}
    model.load_state_dict(rest, strict=False, assign=True)
    model.register_buffer("cache_scales", read("cache_scales"))
    return model.to(device)


def calibration_id(path: Path) -> str:
    return _origin(_open(path)).calibration


def _expected(model: PreTrainedModel) -> Iterator[tuple[str, tuple[int, ...], bool]]:
    linears = {f"{name}.weight" for name in linear_names(model)}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        yield name, tuple(parameter.shape), name in linears
        if name in linears:
            outputs, inputs = parameter.shape
            parts = {"weight_scale": (outputs,), "bias": (outputs,), "input_shift": (inputs,), "input_scale": ()}
            yield from ((name.removesuffix("weight") + part, shape, False) for part, shape in parts.items())
    yield "cache_scales", (model.config.num_hidden_layers, 2), False


def _open(path: Path) -> TensorReader:
    file = TensorReader(path.expanduser())
    version = file.metadata.get(VERSION_KEY)
    if version is None:
        raise BadInput(f"{path} was not written by backend.save_fp8.\nTo run an FP8 checkpoint, name it as the model.")
    if version != str(VERSION):
        raise BadInput(f"{path} has format version {version}, and this release reads {VERSION}.\nUpgrade the harness.")
    return file


def _origin(file: TensorReader) -> Origin:
    return Origin(file.metadata.get("weights", ""), file.metadata.get("calibration", ""))
