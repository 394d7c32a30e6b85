"""Looking at a tensor must not change how the graph optimizer and the kernels round."""

import os

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerlens as ll
from tests.conformance.oracle import Case, assert_same_weights, normal

# More for a longer search: LAYERLENS_RANDOM_MODELS=100
SEEDS = range(1, 1 + int(os.environ.get("LAYERLENS_RANDOM_MODELS", "3")))


def random_model(seed):
    """Full of sums and products that feed each other, and of tensors with several users."""
    rng = np.random.default_rng(seed)
    makers = [
        (1, lambda: layers.Dense(8, activation=rng.choice(["linear", "tanh", "gelu"]).item())),
        (1, lambda: layers.Dense(8, use_bias=False, activity_regularizer="l2")),
        (1, layers.BatchNormalization),
        (1, layers.LayerNormalization),
        (1, lambda: layers.Rescaling(0.7, rng.choice([0, 0.3]).item())),
        (1, lambda: layers.Dropout(0.2)),
        (2, layers.Add),
        (2, layers.Add),
        (3, layers.Add),
        (2, layers.Average),
        (2, layers.Subtract),
        (2, layers.Multiply),
    ]
    inputs = keras.Input((8,))
    scaled = layers.Normalization(mean=0.3, variance=1.7)(layers.Rescaling(0.9, 0.1)(inputs))
    tensors = [layers.Dense(8)(layers.Rescaling(1.3)(scaled)) for _ in range(3)]
    for _ in range(12):
        arity, make = makers[rng.integers(len(makers))]
        others = [tensors[at] for at in rng.choice(len(tensors) - 1, arity - 1, replace=False)]
        tensors.append(make()([tensors[-1], *others] if others else tensors[-1]))
    return keras.Model(inputs, layers.Dense(2)(tensors[-1]))


def fusable_model(seed, frozen):
    """Contractions before sums and activations, which oneDNN fuses where no gradient needs them."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    def activation():
        return pick(["linear"] * 4 + ["relu", "tanh", "sigmoid", "gelu", "swish", "elu", "mish"])

    rank = seed % 3
    contraction = [
        lambda **how: layers.Dense(16, **how),
        lambda **how: layers.Conv1D(16, 3, padding="same", **how),
        lambda **how: layers.Conv2D(16, pick([1, 3]), padding="same", **how),
    ][rank]
    makers = [
        *[lambda: contraction(activation=activation(), use_bias=pick([True, True, False]))] * 4,
        *[lambda: layers.Activation(activation())] * 2,
        *[lambda: lambda x: pick([layers.Add, layers.Add, layers.Multiply])()([x, pick(seen)])] * 2,
        *(layers.BatchNormalization, layers.LayerNormalization, layers.LeakyReLU),
    ]
    seen = [keras.Input((*(6,) * rank, 16))]
    for _ in range(10):
        seen.append(pick(makers)()(seen[-1]))
    model = keras.Model(seen[0], layers.Dense(2)(layers.Flatten()(seen[-1])))
    for layer in model.layers[:-1]:
        layer.trainable = not frozen
    return model


def every_fusion():
    """In a frozen base: each pattern that has been seen to round differently once it is read."""
    start = keras.Input((6, 6, 16))

    def conv(x, activation=None):
        return layers.Conv2D(16, 3, padding="same", activation=activation)(x)

    x = layers.ReLU()(layers.Add()([conv(start), start]))
    x = layers.Activation("tanh")(conv(layers.Activation("swish")(conv(x)), "elu"))
    x = layers.Dense(16)(layers.GlobalAveragePooling2D()(layers.Activation("sigmoid")(conv(x))))
    x = layers.Add()([layers.Dense(16)(x), x])
    x = layers.Activation("tanh")(layers.Dense(16, "tanh")(layers.Dense(16, "gelu")(x)))
    model = keras.Model(start, layers.Dense(2)(x))
    for layer in model.layers[:-1]:
        layer.trainable = False
    return model


def equal(one, other):
    return all(map(np.array_equal, one, other))


def assert_trains_bit_for_bit(tmp_path, make):
    x = normal(27, *make().input_shape[1:])
    case = Case(make, x=x, optimizer=lambda: keras.optimizers.SGD(0.01))
    logged = case.train(ll.LayerLens(tmp_path, every=2, strict=True)).get_weights()
    assert all(np.isfinite(weight).all() for weight in logged)
    plain = case.train().get_weights()
    if not equal(logged, plain) and any(
        not equal(case.train().get_weights(), plain) for _ in range(5)
    ):
        pytest.skip("TensorFlow does not repeat this model: the order of a sum depends on timing")
    assert_same_weights(logged, plain)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_random_models_train_bit_for_bit(tmp_path, seed):
    assert_trains_bit_for_bit(tmp_path, lambda: random_model(seed))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_random_fusable_models_train_bit_for_bit(tmp_path, seed):
    assert_trains_bit_for_bit(tmp_path, lambda: fusable_model(seed, frozen=seed % 4 > 0))


def test_fused_layers_train_bit_for_bit(tmp_path, capfd):
    assert_trains_bit_for_bit(tmp_path, every_fusion)
    assert "remapper failed" not in capfd.readouterr().err
