"""DeepSpeed's automatic tensor parallelism, as a transform that other backends stack on."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.module_inject.auto_tp import AutoTP
from deepspeed.module_inject.layers import TensorParallel_Layer
from filelock import FileLock
from transformers import PreTrainedModel

from harness.backends.facts import converted_share, linear_sizes
from harness.config import Cell, digest
from harness.errors import Unsupported
from harness.folders import cache_folder
from harness.worker.loading import own_parameters, skeleton
from harness.worker.world import World


def check_shardable(cell: Cell) -> None:
    if getattr(torch, cell.dtype) not in get_accelerator().supported_dtypes():
        raise Unsupported(f"DeepSpeed does not run {cell.dtype} on this {cell.device}.\nUse float32 or bfloat16.")
    if cell.ranks == 1:
        return
    model = skeleton(cell)
    try:
        AutoTP.tp_parser(model)
    except (AssertionError, ValueError) as error:
        raise Unsupported(
            f"DeepSpeed's AutoTP cannot shard {model.config.model_type} models.\nUse ranks=1, or backend=hf."
        ) from error


def shard(model: PreTrainedModel, cell: Cell, world: World, keep_head_whole: bool = False) -> dict[str, Any]:
    """Leave this rank's share of a mapped model, in the cell's dtype and on its device. Returns facts about it."""
    dtype = getattr(torch, cell.dtype)
    sizes = linear_sizes(model)
    details = {"all_reduce": _all_reduce_name(world, dtype)} if world.size > 1 else {}
    with _head_hidden(model, keep_head_whole), _casts_disabled(model):
        deepspeed.init_inference(model, tensor_parallel={"tp_size": world.size}, dtype=dtype)
    own_parameters(model.to(world.device), dtype)
    fraction = converted_share(sizes, model, lambda module: isinstance(module, TensorParallel_Layer))
    if world.size > 1 and not fraction:
        raise Unsupported(f"DeepSpeed's AutoTP sharded no layer of this {model.config.model_type} model.")
    return {"sharded_fraction": fraction, "details": details}


@contextmanager
def _head_hidden(model: PreTrainedModel, hide: bool) -> Iterator[None]:
    head = model.get_output_embeddings()
    if hide:
        model.set_output_embeddings(torch.nn.Identity())
    yield
    if hide:
        model.set_output_embeddings(head)


def _casts_disabled(model: PreTrainedModel) -> Any:
    """`init_inference` casts the whole model before it shards it. That rounds RoPE's frequencies, which moves
    the logits, and gives every rank a private copy of all the weights."""
    return mock.patch.multiple(model, half=lambda: model, bfloat16=lambda: model, float=lambda: model)


def connect(world: World) -> None:
    """Start DeepSpeed's communication on the ranks' process group."""
    if world.device.type == "cuda":
        deepspeed.init_distributed("nccl")
        return
    ops = deepspeed.ops.__compatible_ops__
    if world.local_size < world.size or not shutil.which(os.environ.get("CXX", "c++")):
        ops["deepspeed_shm_comm"] = False
    if ops.get("deepspeed_shm_comm"):
        _build_shared_memory_op(world)
    # The op names its /dev/shm files after the port. The scratch folder's name is ours alone.
    with mock.patch.dict(os.environ, MASTER_PORT=world.scratch.name):
        deepspeed.init_distributed("gloo")
    world.barrier()
    for buffer in Path("/dev/shm").glob(f"*{world.scratch.name}_{world.rank}"):
        buffer.unlink()  # every rank has mapped it by now


def _all_reduce_name(world: World, dtype: torch.dtype) -> str:
    if world.device.type == "cuda":
        return "DeepSpeed's choice of its own kernel and NCCL"
    level = getattr(deepspeed.comm.comm.cdb, "shm_vector_kernel_level", 0)
    return "shared memory" if level >= (1 if dtype == torch.float32 else 2) else "gloo"  # 16 bits need AVX-512


def _build_shared_memory_op(world: World) -> None:
    folder = cache_folder("extensions") / f"torch-{torch.__version__}-deepspeed-{deepspeed.__version__}"
    folder = folder / digest(sys.prefix)  # the build names its environment's headers, and another's would redo it
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    if not any(folder.glob("*/*.so")):
        world.phase("compiling DeepSpeed's op")
    with FileLock(folder / "build.lock"):
        # torch's own lock outlives a killed build, and would make every later run wait for ever.
        for stale in folder.glob("*/lock"):
            stale.unlink()
        get_accelerator().create_op_builder("ShareMemCommBuilder").load(verbose=False)
