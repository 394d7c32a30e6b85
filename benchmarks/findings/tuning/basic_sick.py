"""The plainest form of each fault."""

import numpy as np
from keras import ops
from keras.optimizers import SGD, Adam

from benchmarks.findings import data, faults
from benchmarks.findings import networks as nets
from benchmarks.findings.case import Cases
from benchmarks.findings.scoring import Planted
from benchmarks.findings.training import Trainer
from tb_layerlens.records.measurement import Array

CASES = Cases()


@CASES.add(Planted("non_finite", nan_step=73))
def nan_in_a_batch(trainer: Trainer) -> float:
    task = data.digits()

    def spoil(x: Array, y: Array) -> None:
        x[73, 5, 9] = np.nan

    return trainer.fit(task, nets.mlp(task), steps=120, spoil=spoil)


@CASES.add(Planted("non_finite", ["planted"], nan_step=87))
def nan_in_the_forward_pass(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.cnn(task, [faults.AtStep(87, faults.log_of_negative)]), steps=120)


@CASES.add(Planted("non_finite", ["planted"], nan_step=113))
def nan_in_the_backward_pass(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(
        task, nets.residual(task, [faults.AtStep(113, faults.root_of_zero)]), steps=140
    )


@CASES.add(Planted("dead_units", ["hidden2"]))
def dead_from_a_negative_bias(trainer: Trainer) -> float:
    task = data.digits()
    model = nets.mlp(task, widths=(64, 32, 32))
    model.get_layer("hidden2").bias.assign(np.full(32, -5.0))
    return trainer.fit(task, model, steps=80)


@CASES.add(Planted("dead_units", ["conv1"]))
def mostly_dead_midway(trainer: Trainer) -> float:
    task = data.images()
    model = nets.cnn(task)
    kill = faults.Change(60, "conv1", lambda b: b - 20 * (np.arange(12) > 0))
    return trainer.fit(task, model, callbacks=[kill], steps=140)


@CASES.add(Planted("dead_units", ["expand"]))
def dead_in_a_transformer(trainer: Trainer) -> float:
    task = data.tokens()
    return trainer.fit(task, nets.transformer(task, **faults.bias(-10)), steps=80)


@CASES.add(Planted("saturation", ["hidden1"], cause="data_scale"))
def saturated_by_large_inputs(trainer: Trainer) -> float:
    task = data.digits().scaled(255)
    return trainer.fit(task, nets.mlp(task, activation="tanh"), steps=80)


@CASES.add(Planted("saturation", ["hidden1", "hidden2"]))
def saturated_by_large_weights(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(
        task, nets.mlp(task, activation="sigmoid", **faults.normal(10)), SGD(0.1), steps=80
    )


@CASES.add(Planted("vanishing_gradient", ["hidden1"]))
def twelve_sigmoids(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(
        task, nets.mlp(task, widths=[32] * 12, activation="sigmoid"), SGD(0.1), steps=80
    )


@CASES.add(Planted("vanishing_gradient", ["hidden1"]))
def twelve_sigmoids_with_adam(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(
        task, nets.mlp(task, widths=[32] * 12, activation="sigmoid"), Adam(1e-3), steps=80
    )


@CASES.add(Planted("vanishing_gradient", ["hidden1"]))
def tiny_weights(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(
        task,
        nets.mlp(task, widths=[32] * 6, activation="tanh", **faults.normal(0.01)),
        SGD(0.1),
        steps=80,
    )


@CASES.add(Planted("exploding_gradient", ["hidden1"]))
def huge_weights(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(
        task, nets.mlp(task, widths=[48] * 8, **faults.normal(1)), Adam(1e-3), steps=80
    )


@CASES.add(Planted("exploding_gradient"))
def diverging_regression(trainer: Trainer) -> float:
    task = data.diabetes()
    return trainer.fit(task, nets.mlp(task, activation=None), SGD(0.3), steps=60)


@CASES.add(Planted("signal_collapse", ["planted"]))
def mean_over_the_batch(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(
        task, nets.mlp(task, [faults.apply(lambda x: 0 * x + ops.mean(x, axis=0))]), steps=80
    )


@CASES.add(Planted("signal_collapse", ["planted"]))
def swamped_code(trainer: Trainer) -> float:
    task = data.digits().reconstruction()
    return trainer.fit(
        task, nets.autoencoder(task, [faults.apply(lambda x: 1e-6 * x + 1)]), steps=80
    )


@CASES.add(Planted("update_too_large"))
def adam_at_a_third(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task, widths=(64, 64, 32)), Adam(0.3), steps=80)


@CASES.add(Planted("update_too_large"))
def rate_jumps_midway(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.cnn(task), Adam(faults.rate_jump(100, 3e-3, 1.0)), steps=140)


@CASES.add(Planted("update_too_small"))
def tiny_rate(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task), Adam(1e-7), steps=80)


@CASES.add(Planted("update_too_small"))
def tiny_rate_in_an_lstm(trainer: Trainer) -> float:
    task = data.rows()
    return trainer.fit(task, nets.recurrent(task), SGD(1e-5), steps=100)


@CASES.add(Planted("no_gradient", ["hidden1"]))
def stopped_gradient(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task, [faults.apply(ops.stop_gradient)]), steps=80)


@CASES.add(Planted("underflow"), policy="mixed_float16")
def float16_without_scaling(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task), loss_weights=1e-5, auto_scale_loss=False, steps=80)


@CASES.add(Planted("retracing"))
def python_number_in_each_step(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.loop(task, nets.stack(task), steps=8, passes_number=True)
