"""What TensorFlow and h5py read from a file, to hold our readers against."""

import io
import zipfile

import h5py
import numpy as np


def read_with_tensorflow(prefix):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(prefix))
    found = {}
    for key, dtype in reader.get_variable_to_dtype_map().items():
        found[key] = np.asarray(reader.get_tensor(key), object if dtype == tf.string else None)
    return found


def read_with_h5py(path):
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            path = io.BytesIO(archive.read("model.weights.h5"))
    found = {}
    with h5py.File(path, "r") as file:
        file.visititems(
            lambda key, node: found.update({key: node[...]} if hasattr(node, "dtype") else {})
        )
    return found


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype == object:
        assert actual.tolist() == expected.tolist()
    else:
        assert actual.tobytes() == expected.tobytes()


def assert_holds(checkpoint, expected):
    """`expected` has every stored tensor, by raw key."""
    assert sorted(entry.key for entry in checkpoint.entries) == sorted(expected)
    assert len({entry.name for entry in checkpoint.entries}) == len(expected)
    for entry in checkpoint.entries:
        assert (entry.shape, entry.dtype) == (expected[entry.key].shape, expected[entry.key].dtype)
        assert_same_bits(checkpoint[entry.key], expected[entry.key])
        assert checkpoint.entry(entry.name) is entry


def random_bits(dtype, shape=(3, 5), seed=0):
    """Any bit pattern, so NaNs with payloads and subnormals too."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    data = random.bytes(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def write_keras_weights(path, layers):
    """A `.weights.h5` with a Dense layer for each `name: (kernel, bias)`."""
    with h5py.File(path, "w") as file:
        for number, (name, arrays) in enumerate(layers.items()):
            group = file.create_group(f"layers/dense{f'_{number}' if number else ''}/vars")
            group.attrs["name"] = name
            for position, array in enumerate(arrays):
                group[str(position)] = array
    return path
