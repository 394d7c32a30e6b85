"""Files that Keras 3 and tf-keras write here and now."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest

import tb_layerlens as ll
from tests.checkpoints.oracles import (
    assert_holds,
    assert_same_bits,
    random_bits,
    read_with_h5py,
    read_with_tensorflow,
    write_keras_weights,
)

MODELS = ("stack", "sequence", "subclassed")
SUFFIXES = {
    "keras": (".keras", ".weights.h5", ".h5", "_sharded.weights.json", "_ckpt", "_export"),
    "tf_keras": (".keras", ".weights.h5", ".h5", "_weights.hdf5", "_ckpt", "_weights", "_export"),
}
SAVED = [
    (package, model, suffix)
    for package, suffixes in SUFFIXES.items()
    for model in MODELS
    for suffix in suffixes
    if (model, suffix) != ("subclassed", ".h5") and (suffix != "_export" or model == "stack")
]


def records_every_name(package, model, suffix):
    if package == "keras":
        return (model, suffix) != ("subclassed", "_ckpt")
    if suffix in ("_ckpt", "_weights", "_export"):
        return model != "stack"  # The nested model's name is not in the file.
    return suffix != ".weights.h5" and (model, suffix) != ("subclassed", ".keras")


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    root, script = tmp_path_factory.mktemp("zoo"), Path(__file__).with_name("keras_zoo.py")
    running = []
    for package in SUFFIXES:
        (root / package).mkdir()
        legacy = {"TF_USE_LEGACY_KERAS": str(int(package == "tf_keras"))}
        environment = os.environ | legacy | {"PYTHONPATH": str(script.parents[2])}
        command = [sys.executable, script, package, root / package]
        running.append(subprocess.Popen(command, env=environment))
    assert [process.wait() for process in running] == [0, 0]
    return root


def truth(zoo, package, model):
    with np.load(zoo / package / f"{model}.npz") as arrays:
        return dict(arrays)


@pytest.mark.slow
class TestZoo:
    @pytest.mark.parametrize(("package", "model", "suffix"), SAVED)
    def test_weights_have_the_live_models_names_and_values(self, zoo, package, model, suffix):
        weights = ll.open_checkpoint(zoo / package / f"{model}{suffix}")
        expected = truth(zoo, package, model)
        named = {values.tobytes(): name for name, values in weights.items()}
        assert len(weights) == len(expected)
        for name, values in expected.items():
            if records_every_name(package, model, suffix):
                assert named[values.tobytes()] == name
            else:
                assert named[values.tobytes()].rpartition("/")[2] == name.rpartition("/")[2]

    @pytest.mark.parametrize(("package", "model", "suffix"), SAVED)
    def test_every_stored_tensor_is_read_exactly(self, zoo, package, model, suffix):
        path = zoo / package / f"{model}{suffix}"
        if path.is_dir():
            expected = read_with_tensorflow(str(next(path.rglob("*.index")))[: -len(".index")])
        else:
            files = path.parent.glob(f"{path.name[:-13]}_0*") if path.suffix == ".json" else [path]
            expected = {key: v for file in files for key, v in read_with_h5py(file).items()}
        assert_holds(ll.open_checkpoint(path), expected)

    @pytest.mark.parametrize("package", SUFFIXES)
    @pytest.mark.parametrize("model", MODELS)
    def test_a_live_model_has_those_names_too(self, zoo, package, model):
        lines = (zoo / package / f"{model}.live").read_text().splitlines()
        assert sorted(lines) == sorted(f"{name} same" for name in truth(zoo, package, model))

    def test_a_slot_names_the_layer_of_a_weight_made_in_an_eager_call(self, zoo):
        weights = ll.open_checkpoint(zoo / "keras/subclassed_ckpt")
        assert_same_bits(
            weights["first_inner/kernel"], truth(zoo, "keras", "subclassed")["first/inner/kernel"]
        )

    @pytest.mark.parametrize("model", ["stack", "sequence"])
    def test_names_come_from_the_config_where_keras_stored_none(self, zoo, model, tmp_path):
        """As before Keras 3.6; and an unzipped archive opens too."""
        shutil.unpack_archive(zoo / "keras" / f"{model}.keras", tmp_path, "zip")
        with h5py.File(tmp_path / "model.weights.h5", "r+") as file:
            file["vars"].attrs.clear()
            file.visititems(lambda _, node: node.attrs.clear())
        weights = ll.open_checkpoint(tmp_path)
        for name, values in truth(zoo, "keras", model).items():
            assert_same_bits(weights[name], values)

    def test_any_shard_opens_them_all_and_a_missing_one_is_named(self, zoo, tmp_path):
        for file in (zoo / "keras").glob("stack_sharded*"):
            shutil.copy(file, tmp_path)
        assert len(ll.open_checkpoint(tmp_path / "stack_sharded_00002.weights.h5")) == 10
        (tmp_path / "stack_sharded_00001.weights.h5").unlink()
        with pytest.raises(ll.LayerLensError, match=r"stack_sharded_00001\.weights\.h5 is missing"):
            ll.open_checkpoint(tmp_path)

    def test_the_format_is_told_by_content(self, zoo, tmp_path):
        shutil.copy(zoo / "tf_keras/stack.h5", tmp_path / "hdf5.keras")
        shutil.copy(zoo / "keras/stack.keras", tmp_path / "archive")
        with zipfile.ZipFile(tmp_path / "deflated.h5", "w", zipfile.ZIP_DEFLATED) as target:
            source = zipfile.ZipFile(tmp_path / "archive")
            for name in source.namelist():
                target.writestr(name, source.read(name))
        for name, package in (
            ("hdf5.keras", "tf_keras"),
            ("archive", "keras"),
            ("deflated.h5", "keras"),
        ):
            expected = truth(zoo, package, "stack")["head/kernel"]
            assert_same_bits(ll.open_checkpoint(tmp_path / name)["head/kernel"], expected)


def test_bfloat16_many_weights_and_two_optimizers(tmp_path):
    import keras

    class Many(keras.layers.Layer):
        def build(self, shape):
            self.parts = [self.add_weight(shape=(n + 1,), name=f"w{n}") for n in range(12)]

    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.half = keras.layers.Dense(3, dtype="bfloat16", name="half")
            self.many = Many(name="many")
            self.d_optimizer, self.other = (
                keras.optimizers.Adam(),
                keras.optimizers.SGD(momentum=0.5),
            )

    model = Pair()
    for layer in (model.half, model.many):
        layer.build((None, 2))
    model.d_optimizer.build(model.half.weights)
    model.other.build(model.many.weights)
    model.build(None)
    model.save_weights(tmp_path / "pair.weights.h5")

    weights = ll.open_checkpoint(tmp_path / "pair.weights.h5")
    assert list(weights) == ["half/kernel", "half/bias", *(f"many/{n}" for n in range(12))]
    assert weights["half/kernel"].dtype == ml_dtypes.bfloat16
    assert_same_bits(weights["half/kernel"], model.half.kernel.numpy())
    assert weights["many/10"].shape == (11,)
    model.many.parts[10].assign_add(np.ones(11))
    result = ll.compare(weights, model)
    assert result.counts == {"changed": 1, "same": 13}
    assert result["many/w10"].a.name == "many/10"


def test_compressed_big_endian_and_unusual_datasets(tmp_path):
    path = write_keras_weights(tmp_path / "odd.weights.h5", {"dense": [np.ones((2, 2))]})
    values = random_bits("float32", (40, 30))
    with h5py.File(path, "r+") as file:
        group = file.create_group("odd/vars")
        group.create_dataset("gzip", data=values, compression="gzip", chunks=(7, 7))
        group["big"] = np.arange(6, dtype=">f4")
        group["flags"], group["complex"] = np.array([True, False]), np.array([1 + 2j])
        group["empty"], group["text"] = np.zeros((0, 3)), "hello"
    weights = ll.open_checkpoint(path)
    assert_same_bits(weights["odd/gzip"], values)
    assert_same_bits(weights.entry("odd/gzip").tensor[5:9, 20:22], values[5:9, 20:22])
    assert_same_bits(weights["odd/big"], np.arange(6, dtype="float32"))
    assert weights["odd/flags"].tolist() == [True, False]
    assert weights["odd/complex"].tolist() == [1 + 2j]
    assert weights["odd/empty"].shape == (0, 3)
    assert weights["odd/text"].item() == b"hello"


def test_keras_2_13_counted_layers_with_weights_twice(tmp_path):
    names = ["first", "second", "third"]
    layers = [{"class_name": "Dense", "config": {"name": name}} for name in names]
    (tmp_path / "config.json").write_text(json.dumps({"config": {"layers": layers}}))
    with h5py.File(tmp_path / "model.weights.h5", "w") as file:
        for number, group in enumerate(["dense", "dense_2", "dense_4"]):
            file[f"_layer_checkpoint_dependencies/{group}/vars/0"] = np.full((1, 1), number)
    found = {name: values.item() for name, values in ll.open_checkpoint(tmp_path).items()}
    assert found == {"first/kernel": 0, "second/kernel": 1, "third/kernel": 2}


def test_keras_2_does_not_count_a_layer_that_a_nested_model_shares(tmp_path):
    shared, head = ({"class_name": "Dense", "config": {"name": n}} for n in ("shared", "head"))
    nested = {"class_name": "Sequential", "config": {"name": "nested", "layers": [shared]}}
    (tmp_path / "config.json").write_text(
        json.dumps({"config": {"layers": [nested, shared, head]}})
    )
    (tmp_path / "metadata.json").write_text('{"keras_version": "2.15.0"}')
    with h5py.File(tmp_path / "model.weights.h5", "w") as file:
        file.create_group("layers/sequential/vars")
        file["layers/sequential/layers/dense/vars/0"] = file["layers/dense/vars/0"] = np.eye(2)
    assert list(ll.open_checkpoint(tmp_path)) == ["nested/shared/kernel", "head/kernel"]


def test_a_quantized_model(tmp_path):
    import keras

    layers = [keras.layers.Dense(4, name="a"), keras.layers.Dense(2, use_bias=False, name="b")]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.quantize("int8")
    model.save_weights(tmp_path / "q.weights.h5")
    weights = ll.open_checkpoint(tmp_path)
    assert list(weights) == ["a/kernel", "a/bias", "a/kernel_scale", "b/kernel", "b/kernel_scale"]
    assert all(m.status == "same" and m.a.name == m.b.name for m in ll.compare(weights, model))


def test_keras_1_and_slashes_in_layer_names(tmp_path):
    stored = {"fc1": ["fc1_W:0", "fc1_b:0"], "conv1/bn": ["conv1/bn/gamma:0"], "head": ["kernel"]}
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.attrs["layer_names0"], file.attrs["layer_names1"] = [b"fc1"], [b"conv1/bn", b"head"]
        file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": []})
        for layer, names in stored.items():
            file.create_group(layer).attrs["weight_names"] = names
            for name in names:
                file[layer][name] = np.ones(2)
    assert list(ll.open_checkpoint(tmp_path / "old.h5")) == [
        "fc1/W",
        "fc1/b",
        "conv1/bn/gamma",
        "head/kernel",
    ]
