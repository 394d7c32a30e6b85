"""Each fault in further families of networks, and with other causes."""

import keras
import numpy as np
from keras import layers, ops
from keras.optimizers import SGD, Adam, RMSprop

from benchmarks.findings import data, faults
from benchmarks.findings import networks as nets
from benchmarks.findings.backend import tensorflow
from benchmarks.findings.case import Cases
from benchmarks.findings.scoring import Planted
from benchmarks.findings.training import Trainer
from tb_layerlens.records.measurement import Array

CASES = Cases()


@CASES.add(Planted("non_finite", nan_step=131))
def infinity_in_a_sequence(trainer: Trainer) -> float:
    task = data.rows()

    def spoil(x: Array, y: Array) -> None:
        x[131, 2, 3, 4] = np.inf

    return trainer.fit(task, nets.transformer(task), steps=150, spoil=spoil)


@CASES.add(Planted("non_finite", ["planted"], nan_step=217))
def nan_under_xla(trainer: Trainer) -> float:
    task = data.cancer()
    return trainer.fit(
        task,
        nets.mlp(task, [faults.AtStep(217, faults.log_of_negative)]),
        steps=260,
        jit_compile=True,
    )


@CASES.add(Planted("non_finite", ["planted"], nan_step=57))
def nan_in_an_autoencoders_gradient(trainer: Trainer) -> float:
    task = data.digits().reconstruction()
    return trainer.fit(
        task, nets.autoencoder(task, [faults.AtStep(57, faults.root_of_zero)]), steps=100
    )


@CASES.add(Planted("non_finite", nan_step=143))
def nan_from_the_optimizer(trainer: Trainer) -> float:
    task = data.wine()
    return trainer.fit(task, nets.mlp(task), SGD(faults.NanRate(143, 0.01)))


@CASES.add(Planted("non_finite", nan_step=123, replayable=False))
def nan_with_random_noise(trainer: Trainer) -> float:
    task = data.wine()
    tf = tensorflow()
    noise = faults.apply(lambda x: x + tf.random.normal(tf.shape(x), stddev=0.1), "noise")
    return trainer.fit(task, nets.mlp(task, [noise, faults.AtStep(123, faults.log_of_negative)]))


@CASES.add(Planted("dead_units", ["act1"]))
def dead_behind_batch_norm(trainer: Trainer) -> float:
    task = data.images()
    model = nets.cnn(task, norm=True)
    model.get_layer("norm1").beta.assign(np.full(12, -8.0))
    return trainer.fit(task, model, steps=100)


@CASES.add(Planted("dead_units", ["code"]))
def dead_code_midway(trainer: Trainer) -> float:
    task = data.digits().reconstruction()
    model = nets.autoencoder(task, activation="relu")
    return trainer.fit(
        task, model, callbacks=[faults.Change(90, "code", lambda b: b - 50)], steps=140
    )


@CASES.add(Planted("dead_units", ["generator/hidden1"]))
def dead_generator(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.gan(task, steps=100, **faults.bias(-6))


@CASES.add(Planted("saturation", ["hidden1"], cause="data_scale"))
def saturated_by_raw_measurements(trainer: Trainer) -> float:
    task = data.labelled("breast_cancer")
    return trainer.fit(task, nets.mlp(task, activation="sigmoid"), SGD(0.01), steps=80)


@CASES.add(Planted("saturation", ["rnn"], cause="data_scale"))
def saturated_rnn(trainer: Trainer) -> float:
    task = data.rows().scaled(200)
    return trainer.fit(task, nets.recurrent(task, layers.SimpleRNN), steps=100)


@CASES.add(Planted("saturation", ["hidden2"]))
def saturated_midway(trainer: Trainer) -> float:
    task = data.wine()
    model = nets.mlp(task, activation="tanh")
    return trainer.fit(
        task, model, callbacks=[faults.Change(80, "hidden2", lambda b: b + 15)], steps=140
    )


@CASES.add(Planted("vanishing_gradient", ["conv1"]))
def sigmoid_cnn(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.cnn(task, depth=8, activation="sigmoid"), SGD(0.05), steps=80)


@CASES.add(Planted("vanishing_gradient", ["hidden1"]))
def tiny_relu_weights(trainer: Trainer) -> float:
    task = data.cancer()
    return trainer.fit(
        task, nets.mlp(task, widths=[24] * 7, **faults.normal(0.02)), SGD(0.05), steps=80
    )


@CASES.add(Planted("exploding_gradient", ["conv1"]))
def huge_cnn_weights(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.cnn(task, depth=6, **faults.normal(1.5)), RMSprop(1e-3), steps=80)


@CASES.add(Planted("exploding_gradient", ["lift", "rnn"]))
def expanding_recurrence(trainer: Trainer) -> float:
    task = data.rows()
    growing = keras.initializers.Identity(4.0)
    model = nets.recurrent(
        task,
        layers.SimpleRNN,
        [layers.Dense(8, name="lift")],
        activation="relu",
        recurrent_initializer=growing,
    )
    return trainer.fit(task, model, Adam(1e-4), steps=80)


@CASES.add(Planted("exploding_gradient", cause="data_scale"))
def sgd_on_raw_targets(trainer: Trainer) -> float:
    task = data.diabetes(raw_targets=True)
    return trainer.fit(task, nets.mlp(task, activation="leaky_relu"), SGD(0.02), steps=60)


@CASES.add(Planted("signal_collapse", ["head"], cause="output_mismatch"))
def softmax_over_one_unit(trainer: Trainer) -> float:
    task = data.cancer()
    model = nets.stack(task, *nets.dense([32]), last=layers.Dense(1, "softmax", name="head"))
    return trainer.fit(task, model, loss="mse", steps=80)


@CASES.add(Planted("signal_collapse", ["planted"]))
def normalised_over_one_value(trainer: Trainer) -> float:
    task = data.diabetes()
    return trainer.fit(
        task,
        nets.mlp(
            task,
            [layers.Dense(1), layers.LayerNormalization(name="planted", beta_initializer="ones")],
            activation="tanh",
        ),
        steps=80,
    )


@CASES.add(Planted("update_too_large"))
def transformer_at_a_huge_rate(trainer: Trainer) -> float:
    task = data.tokens()
    return trainer.fit(task, nets.transformer(task), Adam(0.5), steps=100)


@CASES.add(Planted("update_too_large"))
def autoencoder_at_a_huge_rate(trainer: Trainer) -> float:
    task = data.digits().reconstruction()
    return trainer.fit(task, nets.autoencoder(task), RMSprop(0.3), steps=80)


@CASES.add(Planted("update_too_small"))
def clipped_to_nothing(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.cnn(task), SGD(0.01, global_clipnorm=1e-5), steps=100)


@CASES.add(Planted("update_too_small"))
def fine_tuning_at_a_tiny_rate(trainer: Trainer) -> float:
    task = data.digits()
    model = nets.mlp(task)
    trainer.fit(task, model, steps=100, logged=False)
    model.get_layer("hidden1").trainable = False
    return trainer.fit(task, nets.stack(task, *model.layers[:2]), Adam(1e-8), steps=80)


@CASES.add(Planted("no_gradient", ["encode", "code"]))
def rounded_code(trainer: Trainer) -> float:
    task = data.digits().reconstruction()
    return trainer.fit(
        task, nets.autoencoder(task, [faults.apply(lambda x: ops.round(4 * x))]), steps=80
    )


@CASES.add(Planted("no_gradient", ["stem"]))
def sign_in_a_residual_network(trainer: Trainer) -> float:
    task = data.cancer()
    return trainer.fit(task, nets.residual(task, [faults.apply(ops.sign)]), steps=80)


@CASES.add(Planted("underflow"), policy="mixed_float16")
def float16_with_a_tiny_loss(trainer: Trainer) -> float:
    task = data.diabetes()
    model = nets.mlp(task, activation="tanh")
    return trainer.fit(
        task,
        model,
        loss=lambda y, guess: 1e-6 * ops.square(y - ops.cast(guess, "float32")),
        auto_scale_loss=False,
        steps=80,
    )
