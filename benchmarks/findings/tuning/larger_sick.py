"""Sick trainings of other shapes: wider, deeper, longer, and with other optimizers."""

import keras
import numpy as np
from keras import layers, ops
from keras.optimizers import SGD, Adagrad, Adam, AdamW, RMSprop

from benchmarks.findings import data, faults
from benchmarks.findings import networks as nets
from benchmarks.findings.case import Cases
from benchmarks.findings.scoring import Planted
from benchmarks.findings.training import Trainer

CASES = Cases()


@CASES.add(Planted("non_finite", ["planted"], nan_step=437))
def nan_late_in_a_gru(trainer: Trainer) -> float:
    task, planted = data.rows(), faults.AtStep(437, faults.log_of_negative)
    return trainer.fit(task, nets.recurrent(task, layers.GRU, [planted]), RMSprop(), steps=470)


@CASES.add(Planted("non_finite", ["planted"], nan_step=233))
def nan_in_a_separable_cnns_gradient(trainer: Trainer) -> float:
    task = data.images()
    model = nets.separable(task, [faults.AtStep(233, faults.root_of_zero)])
    return trainer.fit(task, model, AdamW(), steps=250)


@CASES.add(Planted("dead_units", ["hidden4"]))
def dead_deep_in_a_wide_mlp(trainer: Trainer) -> float:
    task = data.moons()
    body = nets.dense([256] * 5)
    body[3] = layers.Dense(256, "relu", name="hidden4", **faults.bias(-3))
    return trainer.fit(task, nets.stack(task, *body), SGD(0.05, momentum=0.9), batch=128)


@CASES.add(Planted("dead_units", ["conv2"]))
def dead_filters_with_rmsprop(trainer: Trainer) -> float:
    task = data.images()
    kill = faults.Change(310, "conv2", lambda b: b - 40)
    return trainer.fit(task, nets.cnn(task, depth=3), RMSprop(), steps=600, callbacks=[kill])


@CASES.add(Planted("dead_units", ["rectify"]))
def dead_relu_layer_on_negative_inputs(trainer: Trainer) -> float:
    task = data.friedman()
    body = layers.Dense(64, name="lift", **faults.bias(-10)), layers.ReLU(name="rectify")
    return trainer.fit(task, nets.stack(task, *body, *nets.dense([32])), Adam(), steps=150)


@CASES.add(Planted("dead_units", ["inner2"]))
def dead_residual_branch(trainer: Trainer) -> float:
    task = data.digits()
    kill = faults.Change(1, "inner2", lambda b: b - 50)
    return trainer.fit(task, nets.residual(task), callbacks=[kill])


@CASES.add(Planted("saturation", ["hidden2"]))
def saturated_second_sigmoid(trainer: Trainer) -> float:
    task = data.digits()
    body = nets.dense([64, 64, 64])
    body[1] = layers.Dense(64, "sigmoid", name="hidden2", **faults.normal(20))
    return trainer.fit(task, nets.stack(task, *body), SGD(0.01), steps=300)


@CASES.add(Planted("saturation", ["conv1"], cause="data_scale"))
def saturated_by_byte_pixels(trainer: Trainer) -> float:
    task = data.images().scaled(2_550)
    return trainer.fit(task, nets.cnn(task, activation="tanh"), SGD(0.01), steps=150)


@CASES.add(Planted("saturation", ["code"]))
def saturated_code_from_a_bias(trainer: Trainer) -> float:
    task = data.digits().reconstruction()
    return trainer.fit(task, nets.autoencoder(task, activation="tanh", **faults.bias(9)))


@CASES.add(Planted("vanishing_gradient", ["hidden1"]))
def twenty_sigmoids_with_momentum(trainer: Trainer) -> float:
    task = data.moons()
    model = nets.mlp(task, widths=[24] * 20, activation="sigmoid")
    return trainer.fit(task, model, SGD(0.01, momentum=0.9), steps=400)


@CASES.add(Planted("vanishing_gradient", ["hidden1"]))
def eight_sigmoids_in_a_regression(trainer: Trainer) -> float:
    task = data.friedman()
    return trainer.fit(task, nets.mlp(task, widths=[32] * 8, activation="sigmoid"), SGD(0.01))


@CASES.add(Planted("vanishing_gradient", ["hidden1"]))
def small_tanh_weights(trainer: Trainer) -> float:
    task = data.digits()
    model = nets.mlp(task, widths=[64] * 8, activation="tanh", **faults.normal(0.01))
    return trainer.fit(task, model, SGD(0.05))


@CASES.add(Planted("exploding_gradient"))
def unit_normal_weights_in_ten_layers(trainer: Trainer) -> float:
    task = data.digits()
    model = nets.mlp(task, widths=[128] * 10, **faults.normal(1))
    return trainer.fit(task, model, Adam(), steps=120)


@CASES.add(Planted("exploding_gradient"))
def deep_linear_regression(trainer: Trainer) -> float:
    task = data.friedman()
    model = nets.mlp(task, widths=[48] * 12, activation=None, **faults.normal(0.4))
    return trainer.fit(task, model, SGD(1e-3, clipnorm=1.0), steps=100)


@CASES.add(Planted("signal_collapse", ["planted"]))
def batch_mean_in_a_cnn(trainer: Trainer) -> float:
    task = data.images()
    planted = faults.apply(lambda x: ops.zeros_like(x) + ops.mean(x, 0, keepdims=True))
    return trainer.fit(task, nets.cnn(task, [planted]), steps=150)


@CASES.add(Planted("signal_collapse", ["hidden2"]))
def swamped_by_a_bias(trainer: Trainer) -> float:
    task = data.moons()
    body = nets.dense([32, 32, 32])
    body[1] = layers.Dense(32, name="hidden2", **faults.bias(1e4))
    body.insert(2, layers.UnitNormalization())
    return trainer.fit(task, nets.stack(task, *body), SGD(0.01))


@CASES.add(Planted("update_too_large"))
def cnn_with_adam_at_one(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.cnn(task, depth=3), Adam(1.0), steps=100)


@CASES.add(Planted("update_too_large"))
def lstm_with_rmsprop_at_a_half(trainer: Trainer) -> float:
    task = data.rows()
    return trainer.fit(task, nets.recurrent(task), RMSprop(0.5), steps=150)


@CASES.add(Planted("update_too_large"))
def tanh_mlp_with_sgd_at_fifty(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task, activation="tanh"), SGD(50.0), steps=120)


@CASES.add(Planted("update_too_small"))
def batch_norm_cnn_at_a_tiny_rate(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.cnn(task, norm=True), SGD(1e-7), steps=150)


@CASES.add(Planted("update_too_small"))
def transformer_with_a_tiny_adagrad(trainer: Trainer) -> float:
    task = data.tokens()
    return trainer.fit(task, nets.transformer(task), Adagrad(1e-6), steps=120)


@CASES.add(Planted("update_too_small"))
def small_batches_at_a_tiny_rate(trainer: Trainer) -> float:
    task = data.friedman()
    return trainer.fit(task, nets.mlp(task), Adam(1e-8), steps=300, batch=4)


@CASES.add(Planted("no_gradient", ["embed", "positions/table"]))
def stopped_embedding(trainer: Trainer) -> float:
    task = data.tokens()
    return trainer.fit(task, nets.transformer(task, [faults.apply(ops.stop_gradient)]), steps=60)


@CASES.add(Planted("no_gradient", ["hidden1"]))
def cast_to_integers(trainer: Trainer) -> float:
    task = data.wine()
    planted = faults.apply(lambda x: ops.cast(ops.cast(4 * x, "int32"), "float32"))
    return trainer.fit(task, nets.mlp(task, [planted]), steps=40)


@CASES.add(Planted("underflow"), policy="mixed_float16")
def float16_cnn_with_a_small_loss_weight(trainer: Trainer) -> float:
    task = data.images()

    def loss(y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return 1e-5 * keras.losses.sparse_categorical_crossentropy(y, predicted)

    return trainer.fit(task, nets.cnn(task), loss=loss, auto_scale_loss=False, steps=60)
