"""Healthy trainings of other shapes: wider, deeper, longer, and with other optimizers."""

import keras
from keras import layers
from keras.optimizers import SGD, Adadelta, Adafactor, Adagrad, Adam, AdamW, Lion, Nadam, RMSprop

from benchmarks.findings import data, faults
from benchmarks.findings import networks as nets
from benchmarks.findings.backend import leave_out_on
from benchmarks.findings.case import Cases
from benchmarks.findings.training import Trainer

CASES = Cases()


@CASES.add()
def wide_mlp_long_past_convergence(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task, widths=[256] * 3), Adam(), steps=4_000, batch=64)


@CASES.add()
def deep_relu_on_two_features(trainer: Trainer) -> float:
    task = data.moons()
    return trainer.fit(task, nets.mlp(task, widths=[64] * 8), Adam(1e-2), steps=1_500)


@CASES.add()
def noisy_regression_at_its_floor(trainer: Trainer) -> float:
    task = data.diabetes()
    return trainer.fit(task, nets.mlp(task, widths=[16]), SGD(0.01), steps=3_000)


@CASES.add()
def heavy_dropout(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task, [layers.Dropout(0.9)], [256, 64]), steps=500)


@CASES.add()
def strong_weight_decay(trainer: Trainer) -> float:
    task = data.digits()
    model = nets.mlp(task, widths=[256, 128], kernel_regularizer=keras.regularizers.L2(1e-2))
    return trainer.fit(task, model, steps=2_000)


@CASES.add()
def twelve_selu_layers(trainer: Trainer) -> float:
    task = data.friedman()
    model = nets.mlp(task, widths=[48] * 12, activation="selu", kernel_initializer="lecun_normal")
    return trainer.fit(task, model, Nadam(), steps=300)


@CASES.add()
def four_sigmoids_with_adam(trainer: Trainer) -> float:
    task = data.digits()
    model = nets.mlp(task, widths=[64] * 4, activation="sigmoid")
    return trainer.fit(task, model, Adam(1e-2), steps=1_200)


@CASES.add()
def tanh_on_moons_with_momentum(trainer: Trainer) -> float:
    task = data.moons()
    model = nets.mlp(task, widths=[8, 8], activation="tanh")
    return trainer.fit(task, model, SGD(0.5, momentum=0.9), steps=1_500)


@CASES.add()
def lion(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.cnn(task, activation="gelu"), Lion(1e-3), steps=300)


@CASES.add()
def adadelta(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task), Adadelta(1.0), steps=300)


@CASES.add()
def adafactor(trainer: Trainer) -> float:
    task = data.cancer()
    return trainer.fit(task, nets.mlp(task, activation="swish"), Adafactor(1e-2))


@CASES.add()
def slow_but_sure_adagrad(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task), Adagrad(), steps=1_500)


@CASES.add()
def separable_cnn_with_squeeze_and_excite(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.separable(task), AdamW(3e-3), steps=400)


@CASES.add()
def deep_batch_norm_cnn_with_a_high_rate(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.cnn(task, depth=10, norm=True), SGD(0.1, 0.9), steps=300)


@CASES.add()
def stacked_bidirectional_lstm(trainer: Trainer) -> float:
    task = data.tokens()
    both_ways = layers.Bidirectional(layers.LSTM(16, return_sequences=True))
    model = nets.recurrent(task, extra=[layers.Embedding(300, 16, mask_zero=True), both_ways])
    return trainer.fit(task, model, Adam(1e-2), steps=400)


@CASES.add()
def simple_rnn_to_convergence(trainer: Trainer) -> float:
    task = data.rows()
    return trainer.fit(task, nets.recurrent(task, layers.SimpleRNN), RMSprop(5e-3), steps=1_500)


@CASES.add()
def transformer_with_restarts(trainer: Trainer) -> float:
    task = data.rows()
    rate = keras.optimizers.schedules.CosineDecayRestarts(5e-3, 100)
    return trainer.fit(task, nets.transformer(task), AdamW(rate), steps=700)


@CASES.add()
def embedding_with_plain_sgd(trainer: Trainer) -> float:
    task = data.tokens()
    model = nets.stack(task, layers.Embedding(20_000, 16), layers.Flatten(), *nets.dense([32]))
    return trainer.fit(task, model, SGD(0.2), steps=400)


@CASES.add()
def relu_code(trainer: Trainer) -> float:
    task = data.digits().reconstruction()
    return trainer.fit(task, nets.autoencoder(task, activation="relu"), steps=1_000)


@CASES.add()
def convolutional_autoencoder(trainer: Trainer) -> float:
    task = data.images().reconstruction()
    down = layers.Conv2D(16, 3, 2, "same", activation="relu")
    up = layers.Conv2DTranspose(16, 3, 2, "same", activation="relu")
    last = layers.Conv2D(1, 3, padding="same", activation="sigmoid")
    return trainer.fit(task, nets.stack(task, down, up, last=last), loss="bce", steps=400)


@CASES.add()
def small_weights_that_adam_grows(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task, widths=[64] * 4, **faults.normal(0.01)), steps=500)


@CASES.add()
def targets_in_the_thousandths(trainer: Trainer) -> float:
    task = data.friedman()
    task = data.Task(task.x, task.y / 1_000)
    last = nets.head(task, kernel_initializer="zeros")
    return trainer.fit(task, nets.stack(task, *nets.dense([32]), last=last), Adam(1e-4), steps=400)


@CASES.add(policy="mixed_float16")
def float16_transformer(trainer: Trainer) -> float:
    leave_out_on("jax")  # It has no such attention on a CPU.
    task = data.rows()
    return trainer.fit(task, nets.transformer(task), steps=300)


@CASES.add()
def long_gan(trainer: Trainer) -> float:
    return trainer.gan(data.moons(), steps=1_500)
