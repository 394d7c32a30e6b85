"""A loop that trains a Keras model without `fit`, written for each back end in its own way."""

import contextlib

import keras

import tb_layerlens as ll
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import BATCH, as_numpy, assert_same_weights

if BACKEND == "jax":
    import jax
elif BACKEND == "tensorflow":
    import tensorflow as tf


def squared_error(y, prediction):
    return keras.ops.mean((prediction - y) ** 2)


def stateful_step(model, optimizer, loss_of):
    def on_torch(x, y):
        model.zero_grad()
        loss = loss_of(keras.ops.convert_to_tensor(y), model(x, training=True))
        optimizer.scale_loss(loss).backward()
        weights = model.trainable_weights
        optimizer.apply([one.value.grad for one in weights], weights)
        return {"error": loss.detach()}

    def on_tensorflow(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x, training=True))
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
        return {"error": loss}

    return on_torch if BACKEND == "torch" else tf.function(on_tensorflow)


def stateless_step(model, optimizer, loss_of):
    def forward(trained, others, own, x, y):
        prediction, others = model.stateless_call(trained, others, x, training=True)
        loss = loss_of(y, prediction)
        with keras.StatelessScope(zip(optimizer.variables, own, strict=True)):
            return optimizer.scale_loss(loss), (loss, others)

    gradient = jax.grad(forward, has_aux=True)

    def train_step(state, x, y):
        gradients, (loss, others) = gradient(*state, x, y)
        trained, own = optimizer.stateless_apply(state[2], gradients, state[0])
        return {"error": loss}, (trained, others, own)

    return train_step


def variables_of(model):
    return model.trainable_variables, model.non_trainable_variables, model.optimizer.variables


def state_of(model):
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    return tuple([one.value for one in group] for group in variables_of(model))


def batches(case):
    rows = (slice(at, at + BATCH) for at in range(0, len(case.y), BATCH))
    return [keras.tree.map_structure(lambda x, own=own: x[own], (case.x, case.y)) for own in rows]


def watched(step, log_dir, **options):
    """Without `log_dir` it is the plain step."""
    if log_dir is None:
        return contextlib.nullcontext(step)
    return ll.watch(step, log_dir, **{"every": 2, "strict": True, **options})


def train(case, log_dir=None, loss_of=squared_error, jit=None, made=None, **options):
    """The model, and its weights before each step and at the end."""
    model = made or case.model()
    make = stateless_step if BACKEND == "jax" else stateful_step
    step = make(model, model.optimizer, loss_of)
    history, state = [model.get_weights()], None
    if BACKEND == "jax":
        step, state = jax.jit(step, **jit or {}), state_of(model)
    with watched(step, log_dir, **{"model": model, **options}) as step:
        for x, y in batches(case):
            if state:
                _, state = step(state, x, y)
                history.append(weights_in(state, model))
            else:
                step(x, y)
                history.append(model.get_weights())
    for group, values in zip(variables_of(model), state or (), strict=False):
        for variable, value in zip(group, values, strict=True):
            variable.assign(value)
    return model, history


def weights_in(state, model):
    """As `get_weights` gives them."""
    found = zip(*map(keras.tree.flatten, (variables_of(model), state)), strict=True)
    values = {id(variable): value for variable, value in found}
    return [as_numpy(values[id(one)]).astype(one.dtype) for one in model.weights]


def check(case, log_dir, step=2, **options):
    """Trains with and without LayerLens, and checks every logged number of one step."""
    plain, history = train(case, **options)
    assert_same_weights(train(case, log_dir, **options)[1][-1], history[-1], case.drift)
    run = ll.read(log_dir)
    case.check_step(run, step, plain, history[step], history[step + 1])
    return run
