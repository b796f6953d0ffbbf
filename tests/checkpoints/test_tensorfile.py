from contextlib import closing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from harness.checkpoints.tensorfile import DTYPE_CODES, TensorReader, TensorWriter


def bits(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).flatten().view(torch.uint8).tolist()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    kinds=st.lists(st.tuples(st.sampled_from(list(DTYPE_CODES)), st.lists(st.integers(0, 4), max_size=3)), max_size=6),
    room=st.sampled_from([0, 5000]),
)
def test_the_library_reads_back_any_dtype_and_shape_whatever_room_was_left(tmp_path_factory, kinds, room):
    path = tmp_path_factory.mktemp("file") / "t.safetensors"
    torch.manual_seed(0)
    tensors = {
        f"é/{n}": (torch.rand(shape) * 9).to(dtype).permute(list(range(len(shape)))[::-1])
        for n, (dtype, shape) in enumerate(kinds)
    }
    with TensorWriter(path, room) as writer:
        for name, tensor in tensors.items():
            writer.add(name, tensor)
        writer.finish({"note": "kept"})
    reader = TensorReader(path)
    with safe_open(path, "pt") as file:
        assert (file.metadata(), set(file.keys())) == ({"format": "pt", "note": "kept"}, set(tensors))
        for name, tensor in tensors.items():
            read = file.get_tensor(name)
            assert (read.dtype, read.shape, bits(read)) == (tensor.dtype, tensor.shape, bits(tensor))
            assert bits(reader.read(name)) == bits(tensor)
    reader.close()
    assert list(path.parent.iterdir()) == [path]


def test_an_unfinished_file_never_has_its_name(tmp_path):
    with pytest.raises(KeyError), TensorWriter(tmp_path / "t.safetensors", 100) as writer:
        writer.add("a", torch.ones(3))
        assert not (tmp_path / "t.safetensors").exists()
        writer.add("a", torch.ones(3))
    assert not list(tmp_path.iterdir())


def test_a_file_larger_than_memory_is_written_and_read(tmp_path):
    count, tail = 2**40, torch.arange(5, dtype=torch.uint8)
    with TensorWriter(tmp_path / "sparse.safetensors") as writer:
        writer.declare("a", torch.uint8, [count])
        writer.write_header({})
        writer.fill("a", tail, count - 5)
        with closing(TensorReader(writer.draft)) as reader:
            assert reader.read("a", count - 6).tolist() == [0, 0, 1, 2, 3, 4]
