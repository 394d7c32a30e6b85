"""Checkpoints and SavedModels that TensorFlow writes here and now."""

import os
import shutil

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import tb_layerlens as ll
from tests.checkpoints.oracles import (
    assert_holds,
    assert_same_bits,
    random_bits,
    read_with_tensorflow,
)

OLD_TYPES = ["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"]
OLD_TYPES += ["complex64", "complex128"]
TYPES = [*OLD_TYPES, "uint16", "uint32", "uint64", ml_dtypes.bfloat16]


def save_by_name(prefix, arrays, slices=None):
    names = [name for name, _ in arrays]
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=names,
        shape_and_slices=slices or [""] * len(names),
        tensors=[tf.constant(array) for _, array in arrays],
    )


def save_step(folder, number):
    save_by_name(folder / f"ckpt-{number}", [("w", np.float32(number))])


def test_known_answer(tmp_path):
    import keras

    kernel = np.float32([[-1.7741445], [-0.07314294], [-0.07213379], [1.1694099], [-0.36803177]])
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1, name="dense")])
    model.compile("adam", "mse")
    model.train_on_batch(np.ones((2, 5)), np.ones(2))
    model.set_weights([kernel, np.float32([1.7487208])])
    tf.saved_model.save(model, tmp_path)

    weights = ll.open_checkpoint(tmp_path)
    assert list(weights) == ["dense/kernel", "dense/bias"]
    output = np.arange(1, 6) @ weights["dense/kernel"] + weights["dense/bias"]
    assert output.item() == pytest.approx(2.44937, abs=1e-5)
    assert sum(entry.role == "optimizer" for entry in weights.entries) == 6


def test_every_type_and_an_index_of_many_blocks(tmp_path):
    arrays = {np.dtype(dtype).name: random_bits(dtype) for dtype in TYPES}
    arrays |= {"scalar": np.array(3.5), "empty": np.zeros((0, 4), "float32")}
    arrays |= {"strings": np.array([[b"", b"a\0\xff" * 100]], object)}
    arrays |= {f"{n}/{'é' * 300}": np.array([n]) for n in range(600)}
    save_by_name(tmp_path / "all", list(arrays.items()))
    assert_holds(ll.open_checkpoint(tmp_path / "all"), arrays)


def test_sliced_variables_over_shards(tmp_path):
    """Offsets past 63 and 8191 take more bytes in the keys of the slices."""
    values = random_bits("float32", (9000, 4))
    cuts = [0, 70, 8500, 9000]
    for part in range(3):
        start, stop = cuts[part : part + 2]
        spec = f"9000 4 {start},{stop - start}:-"
        save_by_name(tmp_path / f"part{part}", [("embedding", values[start:stop])], [spec])
    parts = [str(tmp_path / f"part{part}") for part in range(3)]
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=str(tmp_path / "m"))

    weights = ll.open_checkpoint(tmp_path / "m")
    assert_holds(weights, {"embedding": values})
    assert_same_bits(weights.entry("embedding").tensor[60:80, 1:3], values[60:80, 1:3])
    (tmp_path / "m.data-00001-of-00003").unlink()
    with pytest.raises(ll.LayerLensError, match=r"m\.data-00001-of-00003 is missing"):
        ll.open_checkpoint(tmp_path / "m")


def test_variables_cut_up_by_a_sharding_policy(tmp_path):
    values = random_bits("float32", (20, 30))
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=700)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(w=tf.Variable(values)).write(str(tmp_path / "c"), options)
    assert len(list(tmp_path.glob("c.data-*"))) > 2
    assert_same_bits(ll.open_checkpoint(tmp_path)["w"], values)


def test_the_old_single_file_with_slices_and_shards(tmp_path):
    arrays = {dtype: random_bits(dtype) for dtype in OLD_TYPES}
    split = random_bits("float32", (4, 200))
    tf.raw_ops.SaveSlices(
        filename=str(tmp_path / "model.ckpt-00000-of-00002"),
        tensor_names=[*arrays, "split"],
        shapes_and_slices=[""] * len(arrays) + ["4 200 -:0,150"],
        data=[*map(tf.constant, arrays.values()), split[:, :150]],
    )
    tf.raw_ops.SaveSlices(
        filename=str(tmp_path / "model.ckpt-00001-of-00002"),
        tensor_names=["split"],
        shapes_and_slices=["4 200 -:150,50"],
        data=[split[:, 150:]],
    )
    for spelling in ("", "model.ckpt", "model.ckpt-00001-of-00002"):
        assert_holds(ll.open_checkpoint(tmp_path / spelling), arrays | {"split": split})


def test_roles_in_a_name_based_checkpoint(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        kernel, lone_v = v1.get_variable("dense/kernel", (2, 2)), v1.get_variable("attention/v", 2)
        v1.train.AdamOptimizer().minimize(kernel * lone_v, v1.train.get_or_create_global_step())
        session.run(v1.global_variables_initializer())
        prefix = v1.train.Saver().save(session, str(tmp_path / "model.ckpt"), global_step=7)
    weights = ll.open_checkpoint(f"{prefix}.meta")
    assert_holds(weights, read_with_tensorflow(prefix))
    assert list(weights) == ["attention/v", "dense/kernel"]
    assert [entry.name for entry in weights.entries if entry.role == "other"] == ["global_step"]


def test_modules_unnamed_variables_iterators_and_two_models(tmp_path):
    def network(value):
        module = tf.Module()
        module.w = tf.Variable([value], name="dense/kernel")
        return module

    iterator = iter(tf.data.Dataset.range(3))
    held = {"generator": network(1.0), "critic": network(2.0), "scale": tf.Variable(3.0)}
    tf.train.Checkpoint(**held, step=tf.Variable(5), data=iterator).save(str(tmp_path / "c"))
    weights = ll.open_checkpoint(tmp_path)
    assert {name: values.item() for name, values in weights.items()} == {
        "generator/dense/kernel": 1.0,
        "critic/dense/kernel": 2.0,
        "scale": 3.0,
    }
    assert weights["step"] == 5
    with pytest.raises(ll.LayerLensError, match="TensorFlow objects"):
        next(entry for entry in weights.entries if entry.key.startswith("data")).read()


class TestPaths:
    @pytest.fixture
    def folder(self, tmp_path):
        """Saves 9 and 10, copied in the wrong order to a folder with an awkward name."""
        (tmp_path / "made").mkdir()
        for number in (9, 10):
            save_step(tmp_path / "made", number)
        folder = shutil.move(tmp_path / "made", tmp_path / "run [1] 模型*")
        os.utime(folder / "ckpt-10.index", (1, 1))
        return folder

    @pytest.mark.parametrize(
        "ending", ["", "/", "/ckpt-10", "/ckpt-10.index", "/ckpt-10.data-00000-of-00001"]
    )
    def test_spellings(self, folder, ending, monkeypatch):
        monkeypatch.chdir(folder.parent)
        for name in ("HOME", "USERPROFILE"):
            monkeypatch.setenv(name, str(folder.parent))
        for start in (str(folder), folder.name, f"~/{folder.name}"):
            assert ll.open_checkpoint(start + ending)["w"] == 10

    @pytest.mark.parametrize(
        "named", ["ckpt-10", "/other/machine/ckpt-10", r"C:\\runs\\ckpt-10", "ckpt-11", "ckpt-9"]
    )
    def test_a_stale_state_file(self, folder, named):
        (folder / "checkpoint").write_text(f'model_checkpoint_path: "{named}"\n')
        os.utime(folder / "ckpt-9.index", (1, 1))
        assert ll.open_checkpoint(folder)["w"] == 10
        assert ll.open_checkpoint(folder / "checkpoint")["w"] == 10

    def test_a_state_file_tells_of_a_new_start_into_an_old_folder(self, folder):
        (folder / "checkpoint").write_text('model_checkpoint_path: "ckpt-9"\n')
        assert ll.open_checkpoint(folder)["w"] == 9

    def test_shards_of_another_save_are_ignored(self, folder):
        (folder / "ckpt-10.data-00000-of-00002").write_bytes(bytes(4))
        assert ll.open_checkpoint(folder / "ckpt-10.data-00000-of-00002")["w"] == 10

    def test_what_is_missing_is_named(self, folder):
        with pytest.raises(ll.LayerLensError, match=r"no such file.*ckpt-9"):
            ll.open_checkpoint(folder / "ckpt-3")
        (folder / "ckpt-9.index").unlink()
        with pytest.raises(ll.LayerLensError, match=r"ckpt-9\.index, is missing"):
            ll.open_checkpoint(folder / "ckpt-9")

    def test_a_folder_above_one_series_but_not_above_two(self, folder):
        assert ll.open_checkpoint(folder.parent)["w"] == 10
        save_step(folder.parent / "other", 1)
        with pytest.raises(ll.LayerLensError, match=r"Choose one.*other/ckpt-1, .*模型"):
            ll.open_checkpoint(folder.parent)

    def test_a_prefix_that_ends_in_a_slash(self, tmp_path):
        save_by_name(f"{tmp_path}/", [("w", 1.0)])
        for ending in ("", "/", "/.index", "/.data-00000-of-00001"):
            assert ll.open_checkpoint(f"{tmp_path}{ending}")["w"] == 1

    def test_a_saved_model_by_any_of_its_parts(self, tmp_path):
        module = tf.Module()
        module.w = tf.Variable([1.0], name="w")
        tf.saved_model.save(module, tmp_path)
        for part in ("", "saved_model.pb", "fingerprint.pb", "variables", "variables/variables"):
            weights = ll.open_checkpoint(tmp_path / part)
            assert (weights.format, list(weights)) == ("SavedModel", ["w"])
        shutil.rmtree(tmp_path / "variables")
        with pytest.raises(ll.LayerLensError, match="`variables` is missing"):
            ll.open_checkpoint(tmp_path)
