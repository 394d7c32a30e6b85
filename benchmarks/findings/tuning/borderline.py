"""Trainings, sick and healthy, that lie close to the border between two answers."""

import keras
import numpy as np
from keras import ops
from keras.optimizers import SGD, Adam

from benchmarks.findings import data, faults
from benchmarks.findings import networks as nets
from benchmarks.findings.case import Cases
from benchmarks.findings.scoring import Planted
from benchmarks.findings.training import Trainer

CASES = Cases()


@CASES.add()
def binarised_straight_through(trainer: Trainer) -> float:
    task = data.wine()
    binarise = faults.apply(lambda x: x + ops.stop_gradient(ops.sign(x) - x), "binarise")
    return trainer.fit(task, nets.mlp(task, [binarise], activation=None), steps=80)


@CASES.add()
def sparse_code_in_small_batches(trainer: Trainer) -> float:
    task = data.digits()
    model = nets.mlp(task, widths=(128,), activity_regularizer=keras.regularizers.L1(5e-3))
    return trainer.fit(task, model, Adam(1e-2), steps=120, batch=8)


@CASES.add(Planted("no_gradient", ["conv1"]))
def threshold_in_a_cnn(trainer: Trainer) -> float:
    task = data.images()
    threshold = faults.apply(lambda x: (ops.sign(x - 0.1) + 1) / 2)
    return trainer.fit(task, nets.cnn(task, [threshold]), steps=60)


@CASES.add(Planted("dead_units", ["hidden1"]))
def dead_near_the_end(trainer: Trainer) -> float:
    task = data.cancer()
    kill = faults.Change(66, "hidden1", lambda b: b - 99 * (np.arange(64) > 2))
    return trainer.fit(task, nets.mlp(task), steps=90, batch=16, callbacks=[kill])


@CASES.add(Planted("vanishing_gradient", ["conv1"]))
def tiny_cnn_weights(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.cnn(task, depth=6, **faults.normal(0.005)), SGD(0.1), steps=60)
