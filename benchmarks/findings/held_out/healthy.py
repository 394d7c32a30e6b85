"""Trainings that learn."""

import keras
from keras import layers
from keras.optimizers import SGD, Adam, Adamax, AdamW, Ftrl, Lamb, RMSprop

from benchmarks.findings import data
from benchmarks.findings import networks as nets
from benchmarks.findings.case import Cases
from benchmarks.findings.training import Trainer

CASES = Cases()


@CASES.add()
def very_wide_mlp_on_few_examples(trainer: Trainer) -> float:
    task = data.wine()
    return trainer.fit(task, nets.mlp(task, widths=[1024, 512]), RMSprop(), steps=600, batch=16)


@CASES.add()
def raw_digits_with_sgd(trainer: Trainer) -> float:
    task = data.labelled("digits")
    return trainer.fit(task, nets.mlp(task, widths=[128, 64]), SGD(0.02, 0.9), steps=500)


@CASES.add()
def funnel_to_four_relus(trainer: Trainer) -> float:
    task = data.cancer()
    return trainer.fit(task, nets.mlp(task, widths=[32, 16, 8, 4]), Adam(), steps=700)


@CASES.add()
def logistic_regression_with_ftrl(trainer: Trainer) -> float:
    task = data.cancer()
    return trainer.fit(task, nets.stack(task), Ftrl(0.1, l1_regularization_strength=0.1))


@CASES.add()
def sigmoids_behind_batch_norm(trainer: Trainer) -> float:
    task = data.images()
    model = nets.cnn(task, depth=6, norm=True, activation="sigmoid")
    return trainer.fit(task, model, Adam(), steps=300)


@CASES.add()
def sixteen_tanh_layers(trainer: Trainer) -> float:
    task = data.digits()
    model = nets.mlp(task, widths=[64] * 16, activation="tanh", kernel_initializer="orthogonal")
    return trainer.fit(task, model, SGD(0.02), steps=400)


@CASES.add()
def regression_with_a_large_offset(trainer: Trainer) -> float:
    task = data.friedman()
    task = data.Task(task.x, task.y + 2_000)
    last = nets.head(task, bias_initializer=keras.initializers.Constant(2_000))
    return trainer.fit(task, nets.stack(task, *nets.dense([32, 32]), last=last), steps=300)


@CASES.add()
def mean_absolute_error_in_batches_of_two(trainer: Trainer) -> float:
    task = data.friedman()
    return trainer.fit(task, nets.mlp(task), Adam(), loss="mae", steps=1_500, batch=2)


@CASES.add()
def spatial_dropout_and_noise(trainer: Trainer) -> float:
    task, noise = data.images(), [layers.SpatialDropout2D(0.5), layers.GaussianNoise(0.1)]
    return trainer.fit(task, nets.cnn(task, noise, depth=3), Lamb(1e-2), steps=400)


@CASES.add()
def cnn_with_global_max_pooling(trainer: Trainer) -> float:
    task = data.images()
    body = [layers.Conv2D(filters, 3, activation="relu") for filters in (16, 64)]
    return trainer.fit(task, nets.stack(task, *body, layers.GlobalMaxPooling2D()), steps=900)


@CASES.add()
def causal_convolutions_on_text(trainer: Trainer) -> float:
    task = data.text()
    body = [layers.Conv1D(32, 2, 1, "causal", None, 2**at, activation="relu") for at in range(3)]
    model = nets.stack(task, layers.Embedding(task.classes, 16), *body, layers.Flatten())
    return trainer.fit(task, model, steps=1_200, batch=64)


@CASES.add()
def residual_network_at_a_small_rate(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.residual(task), Adam(3e-5), steps=1_200)


@CASES.add()
def residual_regression_with_one_cycle(trainer: Trainer) -> float:
    task = data.friedman()
    rate = keras.optimizers.schedules.CosineDecay(0.0, 300, warmup_target=0.03, warmup_steps=100)
    return trainer.fit(task, nets.residual(task), AdamW(rate), steps=450)


@CASES.add()
def lstm_long_past_convergence(trainer: Trainer) -> float:
    task = data.rows()
    return trainer.fit(task, nets.recurrent(task), Adam(2e-2), steps=2_500)


@CASES.add()
def gru_on_single_pixels(trainer: Trainer) -> float:
    task = data.digits().reshaped(64, 1)
    return trainer.fit(task, nets.recurrent(task, layers.GRU), Adam(1e-2, clipnorm=1), steps=500)


@CASES.add()
def transformer_with_dropout(trainer: Trainer) -> float:
    task = data.tokens()
    return trainer.fit(task, nets.transformer(task, [layers.Dropout(0.1)]), Adamax(1e-2), steps=900)


@CASES.add()
def denoising_autoencoder_with_a_sigmoid_code(trainer: Trainer) -> float:
    task = data.digits().reconstruction()
    model = nets.autoencoder(task, [layers.GaussianNoise(0.2)], activation="sigmoid")
    return trainer.fit(task, model, loss="bce", steps=1_500)


@CASES.add()
def head_on_a_frozen_random_base(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.cnn(task, depth=3, trainable=False), Adam(2e-2), steps=400)


@CASES.add()
def fine_tuning_with_a_small_sgd(trainer: Trainer) -> float:
    task = data.images()
    model = nets.cnn(task)
    trainer.fit(task, model, steps=300, logged=False)
    return trainer.fit(task, model, SGD(1e-4), steps=200)


@CASES.add()
def gan_on_wine(trainer: Trainer) -> float:
    return trainer.gan(data.wine(), rate=5e-4, steps=800)


@CASES.add(policy="mixed_float16")
def float16_separable_cnn(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.separable(task), steps=250)


@CASES.add()
def own_loop_with_a_residual_network(trainer: Trainer) -> float:
    task = data.wine()
    return trainer.loop(task, nets.residual(task), steps=400)
