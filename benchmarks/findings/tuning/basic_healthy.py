"""Healthy trainings, each chosen to resemble a fault."""

from dataclasses import replace

from keras import layers
from keras.optimizers import SGD, Adam, RMSprop, schedules

from benchmarks.findings import data
from benchmarks.findings import networks as nets
from benchmarks.findings.case import Cases
from benchmarks.findings.training import Trainer

CASES = Cases()


@CASES.add()
def mlp(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task))


@CASES.add()
def mlp_with_lively_adam(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task, widths=(256, 128, 64)), Adam(2e-2))


@CASES.add()
def mlp_with_rmsprop(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task, widths=(256, 64)), RMSprop(1e-2))


@CASES.add()
def mlp_for_twelve_steps(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task), Adam(1e-2), steps=12, batch=128)


@CASES.add()
def mlp_one_example_a_step(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task), SGD(0.02), steps=600, batch=1)


@CASES.add()
def deep_narrow_mlp(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task, widths=[16] * 8), steps=500)


@CASES.add()
def unnormalised_inputs(trainer: Trainer) -> float:
    task = data.labelled("breast_cancer")
    return trainer.fit(task, nets.mlp(task), Adam(1e-3), steps=400)


@CASES.add()
def tanh_on_raw_pixels(trainer: Trainer) -> float:
    task = data.labelled("digits")
    return trainer.fit(task, nets.mlp(task, activation="tanh"))


@CASES.add()
def sigmoids_with_slow_start(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task, widths=[32] * 3, activation="sigmoid"), steps=600)


@CASES.add()
def converged_tanh(trainer: Trainer) -> float:
    task = data.wine()
    return trainer.fit(task, nets.mlp(task, activation="tanh"), Adam(3e-2), steps=800)


@CASES.add()
def resumed_after_converging(trainer: Trainer) -> float:
    task = data.wine()
    model = nets.mlp(task, activation="tanh")
    trainer.fit(task, model, Adam(5e-2), steps=600, logged=False)
    return trainer.fit(task, model, SGD(0.01))


@CASES.add()
def regression_on_raw_targets(trainer: Trainer) -> float:
    task = data.diabetes(raw_targets=True)
    return trainer.fit(task, nets.mlp(task), Adam(1e-2), steps=400)


@CASES.add()
def warm_up_and_decay_to_zero(trainer: Trainer) -> float:
    task = data.digits()
    rate = schedules.CosineDecay(0.0, 100, warmup_target=5e-3, warmup_steps=100)
    return trainer.fit(task, nets.mlp(task, [layers.Dropout(0.5)]), Adam(rate), steps=400)


@CASES.add()
def cnn_with_batch_norm(trainer: Trainer) -> float:
    task = data.images()
    return trainer.fit(task, nets.cnn(task, norm=True), SGD(0.05, momentum=0.9), steps=120)


@CASES.add()
def residual_with_zero_scales(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.residual(task, last_scale="zeros"), SGD(0.05))


@CASES.add()
def lstm(trainer: Trainer) -> float:
    task = data.rows()
    return trainer.fit(task, nets.recurrent(task), Adam(1e-2))


@CASES.add()
def transformer_on_tokens(trainer: Trainer) -> float:
    task = data.tokens()
    return trainer.fit(task, nets.transformer(task), steps=120)


@CASES.add()
def autoencoder(trainer: Trainer) -> float:
    task = data.digits().reconstruction()
    return trainer.fit(task, nets.autoencoder(task, activation="relu"), steps=400)


@CASES.add()
def gan(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.gan(task)


@CASES.add()
def frozen_base(trainer: Trainer) -> float:
    task = data.digits()
    model = nets.mlp(task, widths=(128, 64))
    trainer.fit(replace(task, y=task.y % 5), model, Adam(2e-2), logged=False)
    model.get_layer("hidden1").trainable = False
    return trainer.fit(task, nets.stack(task, *model.layers[:2]), steps=300)


@CASES.add(policy="mixed_float16")
def mixed_float16(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task))


@CASES.add()
def accumulated_gradients(trainer: Trainer) -> float:
    task = data.digits()
    return trainer.fit(task, nets.mlp(task), Adam(5e-3, gradient_accumulation_steps=4), steps=300)
