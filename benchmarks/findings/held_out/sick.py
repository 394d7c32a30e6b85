"""Trainings with one planted fault."""

import keras
import numpy as np
from keras import layers, ops
from keras.optimizers import SGD, Adam, Adamax, AdamW, Nadam, RMSprop

from benchmarks.findings import data, faults
from benchmarks.findings import networks as nets
from benchmarks.findings.case import Cases
from benchmarks.findings.scoring import Planted
from benchmarks.findings.training import Trainer

CASES = Cases()


@CASES.add(Planted("non_finite", ["planted"], nan_step=611))
def nan_in_a_residual_network(trainer: Trainer) -> float:
    task = data.friedman()
    model = nets.residual(task, [faults.AtStep(611, faults.log_of_negative)])
    return trainer.fit(task, model, Nadam(), steps=640, batch=16)


@CASES.add(Planted("non_finite", ["planted"], nan_step=77))
def nan_in_a_transformers_gradient_under_xla(trainer: Trainer) -> float:
    task = data.rows()
    model = nets.transformer(task, [faults.AtStep(77, faults.root_of_zero)])
    return trainer.fit(task, model, AdamW(), steps=90, jit_compile=True)


@CASES.add(Planted("non_finite", nan_step=203))
def nan_in_a_target(trainer: Trainer) -> float:
    def spoil(x: np.ndarray, y: np.ndarray) -> None:
        y[203, 5] = np.nan

    task = data.diabetes()
    return trainer.fit(task, nets.mlp(task), steps=230, spoil=spoil)


@CASES.add(Planted("dead_units", ["hidden3"]))
def dead_last_hidden_layer(trainer: Trainer) -> float:
    task, kill = data.wine(), faults.Change(130, "hidden3", lambda b: b - 200)
    model = nets.mlp(task, [layers.Dropout(0.3)], [128, 64, 16])
    return trainer.fit(task, model, Adamax(), steps=400, batch=8, callbacks=[kill])


@CASES.add(Planted("dead_units", ["conv1"]))
def negative_filters_on_positive_pixels(trainer: Trainer) -> float:
    task, negative = data.images(), keras.initializers.RandomUniform(-0.3, -0.01)
    first = layers.Conv2D(24, 3, activation="relu", kernel_initializer=negative, name="conv1")
    model = nets.stack(task, first, layers.Flatten(), *nets.dense([32]))
    return trainer.fit(task, model, steps=100)


@CASES.add(Planted("dead_units", ["decode"]))
def nearly_dead_decoder(trainer: Trainer) -> float:
    task = data.digits().reconstruction()
    kill = faults.Change(40, "decode", lambda b: b - 500 * (np.arange(48) > 1))
    return trainer.fit(task, nets.autoencoder(task), RMSprop(), steps=250, callbacks=[kill])


@CASES.add(Planted("dead_units", ["hidden1"]))
def dead_new_head_on_a_frozen_base(trainer: Trainer) -> float:
    task = data.images()
    base = layers.Conv2D(8, 3, activation="relu", trainable=False), layers.Flatten()
    return trainer.fit(task, nets.stack(task, *base, *nets.dense([32], **faults.bias(-6))))


@CASES.add(Planted("saturation", ["hidden1"], cause="data_scale"))
def sigmoids_on_raw_cancer_measurements(trainer: Trainer) -> float:
    task = data.labelled("breast_cancer")
    return trainer.fit(task, nets.mlp(task, activation="sigmoid"), SGD(1e-3), steps=250)


@CASES.add(Planted("saturation", ["expand"]))
def saturated_feed_forward_block(trainer: Trainer) -> float:
    task = data.rows()
    block = layers.Dense(64, "tanh", name="expand", **faults.normal(30))
    model = nets.recurrent(task, layers.GRU, [layers.LayerNormalization(), block])
    return trainer.fit(task, model, steps=120)


@CASES.add(Planted("saturation", ["conv2"]))
def tanh_filters_pushed_over(trainer: Trainer) -> float:
    task, push = data.images(), faults.Change(90, "conv2", lambda b: b + 25)
    model = nets.cnn(task, depth=3, activation="tanh")
    return trainer.fit(task, model, Nadam(), steps=260, callbacks=[push])


@CASES.add(Planted("vanishing_gradient", ["hidden1"]))
def ten_wide_sigmoids(trainer: Trainer) -> float:
    task = data.cancer()
    model = nets.mlp(task, widths=[128] * 10, activation="sigmoid")
    return trainer.fit(task, model, SGD(0.1), steps=80, batch=16)


@CASES.add(Planted("vanishing_gradient", ["hidden1"]))
def thirty_narrow_relus(trainer: Trainer) -> float:
    task = data.digits()
    model = nets.mlp(task, widths=[32] * 30, **faults.normal(0.1))
    return trainer.fit(task, model, SGD(0.01), steps=150)


@CASES.add(Planted("vanishing_gradient", ["hidden1"]))
def deep_sigmoid_autoencoder(trainer: Trainer) -> float:
    task = data.digits().reconstruction()
    model = nets.mlp(task, widths=[48, 32, 24, 16, 8, 16, 24, 32, 48], activation="sigmoid")
    return trainer.fit(task, model, SGD(0.5), steps=300)


@CASES.add(Planted("exploding_gradient"))
def amplifying_elu_cnn(trainer: Trainer) -> float:
    task = data.images()
    model = nets.cnn(task, depth=7, activation="elu", **faults.normal(0.8))
    return trainer.fit(task, model, RMSprop(1e-4), steps=70)


@CASES.add(Planted("exploding_gradient"))
def momentum_past_the_stable_rate(trainer: Trainer) -> float:
    task = data.friedman()
    return trainer.fit(task, nets.stack(task), SGD(1.9, momentum=0.5), steps=40, batch=64)


@CASES.add(Planted("signal_collapse", ["planted"]))
def first_example_for_all(trainer: Trainer) -> float:
    task, planted = data.rows(), faults.apply(lambda x: 0 * x + x[:1])
    return trainer.fit(task, nets.recurrent(task, extra=[layers.Dense(8), planted]), steps=120)


@CASES.add(Planted("signal_collapse", ["hidden2"]))
def one_softmax_unit_in_a_regression(trainer: Trainer) -> float:
    task = data.friedman()
    neck = layers.Dense(1, "softmax", name="hidden2")
    return trainer.fit(task, nets.stack(task, *nets.dense([32]), neck, layers.Dense(16, "tanh")))


@CASES.add(Planted("update_too_large"))
def residual_network_with_nadam_at_two(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.residual(task), Nadam(2.0), steps=120)


@CASES.add(Planted("update_too_large"))
def a_schedule_with_a_typo(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.cnn(task), Adam(faults.rate_jump(100, 1e-3, 1.0)), steps=300)


@CASES.add(Planted("update_too_large"))
def gan_at_a_huge_rate(trainer: Trainer) -> float:
    return trainer.gan(data.moons(), rate=1.0, steps=150)


@CASES.add(Planted("update_too_small"))
def gru_with_plain_sgd_at_a_millionth(trainer: Trainer) -> float:
    task = data.rows()
    return trainer.fit(task, nets.recurrent(task, layers.GRU), SGD(1e-6), steps=400)


@CASES.add(Planted("update_too_small"))
def rate_that_decays_at_once(trainer: Trainer) -> float:
    task, rate = data.digits(), keras.optimizers.schedules.ExponentialDecay(1e-3, 1, 0.5)
    return trainer.fit(task, nets.mlp(task), Adam(rate), steps=200)


@CASES.add(Planted("no_gradient", ["encode", "code"]))
def argmax_code(trainer: Trainer) -> float:
    task, planted = data.digits(), faults.apply(lambda x: ops.one_hot(ops.argmax(x, -1), 12))
    task = task.reconstruction()
    return trainer.fit(task, nets.autoencoder(task, [planted]), steps=50)


@CASES.add(Planted("no_gradient", ["hidden1"]))
def floor_between_layers(trainer: Trainer) -> float:
    task = data.moons()
    return trainer.fit(task, nets.mlp(task, [faults.apply(lambda x: ops.floor(8 * x))]), steps=90)


@CASES.add(Planted("underflow"), policy="mixed_float16")
def float16_autoencoder_on_faint_images(trainer: Trainer) -> float:
    task = data.digits().scaled(1e-4).reconstruction()
    model = nets.mlp(task, activation="tanh")
    return trainer.fit(task, model, SGD(0.1), auto_scale_loss=False, steps=60, batch=128)


@CASES.add(Planted("retracing"))
def python_number_in_a_cnns_step(trainer: Trainer) -> float:
    task = data.images()
    return trainer.loop(task, nets.cnn(task, depth=1), steps=14, passes_number=True)
