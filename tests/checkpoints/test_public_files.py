"""Files that other people saved, with many versions of TensorFlow and Keras."""

import pytest

import tb_layerlens as ll
from tests.checkpoints.oracles import assert_holds, read_with_h5py, read_with_tensorflow

DENSES = [
    f"{layer}/{leaf}" for layer in ("dense", "dense_1", "dense_2") for leaf in ("kernel", "bias")
]


@pytest.mark.parametrize(
    ("folder", "prefix"),
    [
        ("saved_model/keras3_gesture", "variables/variables"),
        ("saved_model/tfnet_lstm", "variables/variables"),
        ("saved_model/tfx_keras", "variables/variables"),
        ("tf1_ckpt/tf2onnx_regression", "model"),
        ("tf1_v1_format/serving_half_plus_two", "export-00000-of-00001"),
        ("tf2_ckpt/sonnet_convnet", "checkpoint-1"),
        ("tf2_ckpt/sonnet_mean_2shards", "checkpoint-1"),
    ],
)
def test_values_equal_tensorflows(model_files, folder, prefix):
    expected = read_with_tensorflow(model_files / folder / prefix)
    assert_holds(ll.open_checkpoint(model_files / folder), expected)


@pytest.mark.parametrize(
    "folder",
    [
        "h5_full/gesture_hdf5",
        "h5_weights/eat_tf2",
        "keras_v2/asl_2_15",
        "keras_v3/gesture_3_2",
        "keras_v3/gesture_3_6",
        "weights_h5/tuner_trial",
    ],
)
def test_values_equal_h5pys(model_files, folder):
    (path,) = (model_files / folder).iterdir()
    assert_holds(ll.open_checkpoint(path), read_with_h5py(path))


@pytest.mark.parametrize(
    "folder",
    [
        "h5_full/gesture_hdf5",
        "h5_weights/eat_tf2",
        "keras_v3/gesture_3_2",
        "saved_model/keras3_gesture",
        "saved_model/tfx_keras",
    ],
)
def test_just_the_models_weights_are_listed_in_its_order(model_files, folder):
    assert list(ll.open_checkpoint(model_files / folder)) == DENSES


@pytest.mark.parametrize(
    ("folder", "name", "shape"),
    [
        ("keras_v3/gesture_3_6", "dense_3/kernel", (42, 20)),
        ("keras_v2/asl_2_15", "batch_normalization_1/gamma", (42,)),
        ("keras_v2/asl_2_15", "dense_4/kernel", (42, 128)),
        ("saved_model/tfnet_lstm", "lstm/lstm_cell/recurrent_kernel", (32, 128)),
    ],
)
def test_names_are_the_layers_own(model_files, folder, name, shape):
    weights = ll.open_checkpoint(model_files / folder)
    assert name in list(weights)
    assert weights[name].shape == shape


def test_roles(model_files):
    weights = ll.open_checkpoint(model_files / "saved_model/tfx_keras")
    for entry in weights.entries:
        if "optimizer" in entry.key:
            assert entry.role == "optimizer"
        elif "metrics" in entry.key:
            assert entry.role == "metric"
        else:
            assert entry.role == ("weight" if entry.key.startswith("layer_") else "other")


def test_variables_that_share_a_name_are_all_listed(model_files):
    names = list(ll.open_checkpoint(model_files / "tf2_ckpt/sonnet_convnet"))
    assert sum("exponential_moving_average" in name for name in names) == 12


def test_a_graph_without_variables_is_no_error(model_files):
    assert ll.open_checkpoint(model_files / "saved_model/no_variables").entries == ()
