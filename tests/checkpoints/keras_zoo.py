"""Saves a zoo of models in every Keras format. Run as a script: `keras_zoo.py PACKAGE FOLDER`.

Beside the files, `MODEL.npz` holds each weight under the name that a person would give it, taken
from the live layers. Keras 2 and 3 cannot share a process, hence the script.
"""

import importlib
import sys
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf

import tb_layerlens as ll

PACKAGE, FOLDER = sys.argv[1], Path(sys.argv[2])
keras = importlib.import_module(PACKAGE)
layers = keras.layers
KERAS_3 = PACKAGE == "keras"


def own(prefix, layer, *attributes):
    return {f"{prefix}/{name}": getattr(layer, name) for name in attributes}


def stack():
    block = keras.Sequential(
        [
            layers.Conv2D(3, 2, use_bias=False, name="conv"),
            layers.BatchNormalization(scale=False, name="norm"),
            layers.PReLU(name="act"),
        ],
        name="block1",
    )
    frozen = layers.SeparableConv2D(2, 2, name="frozen", trainable=False)
    head = layers.Dense(2, name="head")
    model = keras.Sequential(
        [keras.Input((5, 5, 2)), block, frozen, layers.Dropout(0.1), layers.Flatten(), head],
        name="net",
    )
    conv, norm, act = block.layers
    return (
        model,
        np.ones((2, 5, 5, 2), "float32"),
        lambda: (
            own("block1/conv", conv, "kernel")
            | own("block1/norm", norm, "beta", "moving_mean", "moving_variance")
            | own("block1/act", act, "alpha")
            | own("frozen", frozen, "depthwise_kernel", "pointwise_kernel", "bias")
            | own("head", head, "kernel", "bias")
        ),
    )


def sequence():
    embed = layers.Embedding(7, 4, name="embed")
    attention = layers.MultiHeadAttention(2, 3, name="attention")
    norm = layers.LayerNormalization(name="norm")
    both = layers.Bidirectional(layers.GRU(2, return_sequences=True, name="gru"), name="both")
    shared = layers.Dense(4, name="shared")
    lstm = layers.LSTM(2, name="lstm")
    tokens = keras.Input((3,), dtype="int32")
    h = embed(tokens)
    h = both(norm(attention(h, h)))
    model = keras.Model(tokens, lstm(shared(shared(h))), name="net")
    cell = ("kernel", "recurrent_kernel", "bias")
    return (
        model,
        np.ones((2, 3), "int32"),
        lambda: (
            own("embed", embed, "embeddings")
            | own("attention/query", attention._query_dense, "kernel", "bias")
            | own("attention/key", attention._key_dense, "kernel", "bias")
            | own("attention/value", attention._value_dense, "kernel", "bias")
            | own("attention/attention_output", attention._output_dense, "kernel", "bias")
            | own("norm", norm, "gamma", "beta")
            | own("both/forward_gru/gru_cell", both.forward_layer.cell, *cell)
            | own("both/backward_gru/gru_cell", both.backward_layer.cell, *cell)
            | own("shared", shared, "kernel", "bias")
            | own("lstm/lstm_cell", lstm.cell, *cell)
        ),
    )


class Block(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = layers.Dense(3, name="inner")

    def call(self, x):
        return self.inner(x)


class Custom(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [Block(name="first"), Block(name="second")]
        self.out = layers.Dense(2, name="out")

    def call(self, x):
        return self.out(self.blocks[1](self.blocks[0](x)))


def subclassed():
    model = Custom(name="net")
    return (
        model,
        np.ones((2, 4), "float32"),
        lambda: (
            own("first/inner", model.blocks[0].inner, "kernel", "bias")
            | own("second/inner", model.blocks[1].inner, "kernel", "bias")
            | own("out", model.out, "kernel", "bias")
        ),
    )


def save(name, model):
    stem = str(FOLDER / name)
    model.save(f"{stem}.keras")
    model.save_weights(f"{stem}.weights.h5")
    tf.train.Checkpoint(model=model, step=tf.Variable(3)).write(f"{stem}_ckpt/ckpt")
    if name != "subclassed":
        model.save(f"{stem}.h5")
    if KERAS_3:
        model.save_weights(f"{stem}_sharded.weights.json", max_shard_size=300 / 2**30)
        if name == "stack":
            model.export(f"{stem}_export", verbose=False)
    else:
        model.save_weights(f"{stem}_weights/ckpt")
        model.save_weights(f"{stem}_weights.hdf5")
        if name == "stack":
            model.save(f"{stem}_export")


def main():
    warnings.simplefilter("ignore")
    random = np.random.default_rng(0)
    for build in (stack, sequence, subclassed):
        model, x, weights = build()
        model.compile("adam", "mse", metrics=["mae"], run_eagerly=True)
        model.train_on_batch(x, np.ones((2, 2), "float32"))
        for variable in weights().values():
            variable.assign(random.normal(size=variable.shape).astype("float32"))
        name = build.__name__
        np.savez(FOLDER / f"{name}.npz", **{k: v.numpy() for k, v in weights().items()})
        save(name, model)
        live = ll.compare(model, FOLDER / f"{name}.keras")
        (FOLDER / f"{name}.live").write_text("\n".join(f"{m.name} {m.status}" for m in live))


if __name__ == "__main__":
    main()
