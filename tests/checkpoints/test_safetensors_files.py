import json
import subprocess
import sys
import tracemalloc

import fsspec
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save, save_file

import tb_layerlens as ll
from tb_layerlens.checkpoints import tensors
from tests.checkpoints.oracles import (
    assert_holds,
    assert_same_bits,
    random_bits,
    write_keras_weights,
)


def test_every_type(tmp_path):
    types = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]
    types += ["f2", "f4", "f8", "?", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    arrays = {np.dtype(dtype).name: random_bits(dtype) for dtype in types}
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((2, 0))}
    save_file(arrays, tmp_path / "model.bin")
    assert_holds(ll.open_checkpoint(tmp_path / "model.bin"), arrays)


def test_shards(tmp_path):
    arrays = {"a.weight": random_bits("f4"), "b.weight": random_bits("f2")}
    places = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(arrays, 1)}
    for name, file in places.items():
        save_file({name: arrays[name]}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for spelling in ("", "model.safetensors.index.json", places["b.weight"]):
        assert_holds(ll.open_checkpoint(tmp_path / spelling), arrays)
    (tmp_path / places["a.weight"]).unlink()
    with pytest.raises(ll.LayerLensError, match=r"model-00001-of-00002\.safetensors is missing"):
        ll.open_checkpoint(tmp_path)


def test_our_own_snapshots(tmp_path):
    with ll.Writer(tmp_path) as writer:
        writer.add("block/conv/kernel", "weight", np.arange(3.0), step=0)
        writer.add("block/conv", "activation", np.ones((2, 3)), step=0)
    weights = ll.open_checkpoint(next(tmp_path.rglob("*.safetensors")))
    assert {name: v.tolist() for name, v in weights.items()} == {"block/conv/kernel": [0, 1, 2]}
    assert weights["activation/block/conv"].shape == (2, 3)


def test_a_wrong_name_is_a_key_error_that_offers_the_right_one(tmp_path):
    save_file({"dense/kernel": np.ones(1)}, tmp_path / "m.safetensors")
    weights = ll.open_checkpoint(tmp_path)
    with pytest.raises(KeyError, match="Similar: dense/kernel"):
        weights["dense/kernal"]
    assert weights.get("nothing") is None


def test_a_url_is_read_through_fsspec(tmp_path):
    path = write_keras_weights(tmp_path / "m.weights.h5", {"d": [np.eye(2)]})
    files = {"/a/m.safetensors": save({"d/kernel": np.eye(2)}), "/b/m.h5": path.read_bytes()}
    fsspec.filesystem("memory").pipe(files)
    assert ll.compare("memory://a", "memory://b/m.h5").counts == {"same": 1}
    fsspec.filesystem("memory").rm(list(files))


@pytest.mark.parametrize("shape", [(4000, 1000), (2, 2_000_000), (2, 2, 1000, 1000)])
def test_a_corner_of_a_large_tensor_takes_little_memory(tmp_path, shape):
    values = np.arange(4_000_000, dtype="float64").reshape(shape)
    save_file({"w": values}, tmp_path / "m.safetensors")
    region = (*(slice(size // 2, size) for size in shape[:-1]), slice(5, 9))
    ll.open_checkpoint(tmp_path)
    tracemalloc.start()
    corner = ll.open_checkpoint(tmp_path).entry("w").tensor[region]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_same_bits(corner, values[region])
    assert peak < values.nbytes / 3


@given(st.lists(st.integers(0, 5), max_size=4), st.integers(1, 30))
def test_blocks_cover_a_tensor_in_order(shape, most):
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    parts = [np.ravel(values[region]) for region in tensors.block_regions(values.shape, most)]
    assert max(map(len, parts)) <= most
    assert np.concatenate(parts).tolist() == list(range(values.size))


@pytest.mark.slow
def test_nothing_here_needs_tensorflow(tmp_path):
    write_keras_weights(tmp_path / "m.weights.h5", {"d": [np.eye(2)]})
    script = (
        "import sys, tb_layerlens as ll; assert ll.compare(sys.argv[1], sys.argv[1]).equal;"
        "assert not {'tensorflow', 'keras', 'tf_keras'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
