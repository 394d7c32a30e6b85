"""Healthy trainings of further families, on other data."""

import keras
from keras import layers, ops
from keras.optimizers import SGD, Adagrad, Adam, AdamW, RMSprop, schedules

from benchmarks.findings import data
from benchmarks.findings import networks as nets
from benchmarks.findings.backend import leave_out_on
from benchmarks.findings.case import Cases
from benchmarks.findings.training import Trainer

CASES = Cases()


@CASES.add()
def wine_with_sgd(trainer: Trainer) -> float:
    task = data.wine()
    return trainer.fit(task, nets.mlp(task, widths=(16, 8)), SGD(0.01), steps=400, batch=8)


@CASES.add()
def raw_iris_with_sigmoids(trainer: Trainer) -> float:
    task = data.labelled("iris")
    return trainer.fit(
        task, nets.mlp(task, widths=(16, 16), activation="sigmoid"), Adam(2e-2), steps=400
    )


@CASES.add()
def raw_wine_behind_batch_norm(trainer: Trainer) -> float:
    task = data.labelled("wine").scaled(100)
    return trainer.fit(
        task,
        nets.stack(task, layers.Dense(32), layers.BatchNormalization(momentum=0.8), layers.ReLU()),
        Adam(1e-2),
        steps=400,
    )


@CASES.add()
def confident_on_cancer(trainer: Trainer) -> float:
    task = data.cancer()
    return trainer.fit(task, nets.mlp(task, widths=(128, 128)), Adam(1e-2), steps=500)


@CASES.add()
def hinge_loss_that_is_met(trainer: Trainer) -> float:
    task = data.wine()
    model = nets.stack(task, *nets.dense([32]), last=layers.Dense(3))

    def hinge(y, scores):
        return keras.losses.categorical_hinge(
            ops.one_hot(ops.cast(ops.reshape(y, [-1]), "int32"), 3), scores
        )

    return trainer.fit(task, model, SGD(0.1), steps=400, loss=hinge)


@CASES.add()
def linear_regression(trainer: Trainer) -> float:
    task = data.diabetes(raw_targets=True)
    return trainer.fit(task, nets.stack(task), SGD(0.05))


@CASES.add()
def zero_initialised_head(trainer: Trainer) -> float:
    task = data.cancer()
    model = nets.stack(
        task, *nets.dense([32, 32], "gelu"), last=nets.head(task, kernel_initializer="zeros")
    )
    return trainer.fit(task, model, SGD(0.02), steps=100)


@CASES.add()
def deep_cnn(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.cnn(task, depth=6), steps=150)


@CASES.add()
def cnn_under_xla(trainer: Trainer) -> float:
    leave_out_on("torch")  # Its compiler fails.
    task = data.images()
    return trainer.fit(
        task,
        nets.cnn(task, [layers.SpatialDropout2D(0.3)], activation="silu"),
        AdamW(5e-3),
        steps=120,
        jit_compile=True,
    )


@CASES.add()
def residual_with_layer_scale(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(
        task, nets.residual(task, last_scale=keras.initializers.Constant(1e-6)), SGD(0.02)
    )


@CASES.add()
def gru_on_text(trainer: Trainer) -> float:
    task = data.text()
    return trainer.fit(
        task,
        nets.recurrent(task, layers.GRU, [layers.Embedding(task.classes, 16)]),
        Adam(2e-2),
        steps=400,
        batch=64,
    )


@CASES.add()
def simple_rnn_with_clipping(trainer: Trainer) -> float:
    task = data.rows()
    return trainer.fit(task, nets.recurrent(task, layers.SimpleRNN), RMSprop(5e-3, clipnorm=1.0))


@CASES.add()
def large_sparse_embedding(trainer: Trainer) -> float:
    task = data.tokens()
    model = nets.stack(task, layers.Embedding(20_000, 8), layers.GlobalAveragePooling1D())
    return trainer.fit(task, model, Adagrad(1.0))


@CASES.add()
def transformer_with_warm_up(trainer: Trainer) -> float:
    task = data.rows()
    rate = schedules.PolynomialDecay(1e-8, 200, 1e-2, power=1.0)
    return trainer.fit(task, nets.transformer(task), AdamW(rate))


@CASES.add()
def tanh_autoencoder(trainer: Trainer) -> float:
    task = data.digits().reconstruction()
    return trainer.fit(
        task,
        nets.autoencoder(task, [layers.GaussianNoise(0.1)], activation="tanh"),
        Adam(1e-2),
        steps=400,
        loss="binary_crossentropy",
    )


@CASES.add()
def gan_on_iris(trainer: Trainer) -> float:
    task = data.labelled("iris")
    return trainer.gan(task, 2e-3, steps=400, activation="leaky_relu")


@CASES.add()
def gentle_fine_tuning(trainer: Trainer) -> float:
    task = data.images()
    model = nets.cnn(task)
    trainer.fit(task, model, steps=100, logged=False)
    return trainer.fit(task, model, SGD(1e-4, momentum=0.9), steps=100)


@CASES.add(policy="mixed_bfloat16")
def mixed_bfloat16(trainer: Trainer) -> float:
    task = data.cancer()
    return trainer.fit(task, nets.residual(task))


@CASES.add(policy="mixed_float16")
def mixed_float16_to_convergence(trainer: Trainer) -> float:
    task = data.wine()
    return trainer.fit(task, nets.mlp(task), Adam(1e-2), steps=500)


@CASES.add()
def rate_cut_again_and_again(trainer: Trainer) -> float:
    task = data.cancer()
    return trainer.fit(
        task,
        nets.mlp(task),
        Adam(schedules.ExponentialDecay(1e-2, 20, 0.3, staircase=True)),
        steps=400,
    )


@CASES.add()
def own_loop(trainer: Trainer) -> float:
    task = data.wine()
    return trainer.loop(task, nets.mlp(task, [layers.Dropout(0.3)], activation="elu"))
