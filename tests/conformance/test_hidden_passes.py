"""A step may take its gradients where no hook sees it. JAX's ways are in `test_jax_steps`."""

import keras
import pytest
from keras import ops

import tb_layerlens as ll
from tests.conformance import test_nan_watch as nans
from tests.conformance.autodiff import BACKEND
from tests.conformance.oracle import both_loss_scales, check_weight_gradients, mlp, why

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(BACKEND == "jax", reason="Its steps are written otherwise."),
]
if BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "torch":
    import torch


def stepping(way, make=mlp):
    """`way` takes the model and a batch, and gives the loss and its scaled gradients."""

    class Own(keras.Model):
        def loss_of(self, x, y):
            return ops.mean((self(x) - y) ** 2)

        def train_step(self, data):
            loss, gradients = way(self, *data[:2])
            if gradients:
                self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
            self.metrics[0].update_state(loss)
            return {}

    def made():
        model = make()
        return Own(model.inputs[0], model.outputs[0])

    return made


def by_tape(model, x, y):
    with tf.GradientTape() as tape:
        loss = model.loss_of(x, y)
        scaled = model.optimizer.scale_loss(loss)
    return loss, tape.gradient(scaled, model.trainable_weights)


def in_halves(model, x, y, half=by_tape):
    totals = 0.0, [tf.zeros_like(one) for one in model.trainable_weights]

    def add(at, totals):
        found = half(model, tf.reshape(x, (2, -1, 4))[at], tf.reshape(y, (2, -1, 2))[at])
        return at + 1, tf.nest.map_structure(lambda total, one: total + one / 2, totals, found)

    return tf.while_loop(lambda at, _: at < 2, add, (0, totals))[1]


def in_halves_by_a_function(model, x, y):
    return in_halves(model, x, y, tf.function(by_tape))


def by_example(model, x, y):
    each = tf.vectorized_map(lambda own: by_tape(model, *own), (x[:, None], y[:, None]))
    return tf.nest.map_structure(lambda one: tf.reduce_mean(one, 0), each)


def by_jacobian(model, x, y):
    with tf.GradientTape() as tape:
        losses = tf.reduce_mean((model(x) - y) ** 2, 1)
    each = tape.jacobian(losses, [one.value for one in model.trainable_weights])
    return tf.reduce_mean(losses), [tf.reduce_mean(one, 0) for one in each]


def without_a_tape(model, x, y):
    loss = model.loss_of(x, y)
    return loss, tf.gradients(loss, [one.value for one in model.trainable_weights])


def functionally(model, x, y):
    def scaled_loss_of(weights):
        with keras.StatelessScope(zip(model.trainable_weights, weights, strict=True)):
            loss = model.loss_of(x, y)
        return model.optimizer.scale_loss(loss), loss

    weights = [one.value.detach() for one in model.trainable_weights]
    gradients, loss = torch.func.grad(scaled_loss_of, has_aux=True)(weights)
    return loss, gradients


BLIND = [in_halves, in_halves_by_a_function, by_example] if BACKEND != "torch" else [functionally]
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="It is about TensorFlow.")


def check(path, way, **options):
    run, loss = check_weight_gradients(path, stepping(way), **options)
    steps, losses = run.curve("loss")
    assert steps.tolist() == list(range(8))
    assert losses[2] == pytest.approx(loss, 1e-5)
    assert run.problems == []
    assert ll.diagnose(run) == []
    return run


@pytest.mark.parametrize("way", BLIND)
def test_the_gradients_and_the_loss_are_logged(tmp_path, way):
    assert "inside a loop" in why(check(tmp_path, way), "hidden", "activation")


@on_tensorflow
@pytest.mark.parametrize("way", [by_jacobian, without_a_tape])
def test_the_activations_too_if_only_the_backward_pass_is_hidden(tmp_path, way):
    run = check(tmp_path, way)
    assert run.stats("hidden", "activation", 2).count == 6 * 5
    assert "the backward pass is hidden" in why(run, "hidden", "activation_gradient")


@on_tensorflow
def test_in_an_eager_step(tmp_path):
    check(tmp_path, by_jacobian, compile={"run_eagerly": True})


@on_tensorflow
def test_under_xla(tmp_path):
    check(tmp_path, in_halves, compile={"jit_compile": True}, drift=2e-6)


def test_on_a_device(tmp_path, force):
    force()
    check(tmp_path, BLIND[0])


@both_loss_scales
def test_they_are_unscaled(tmp_path, optimizer):
    check(tmp_path, BLIND[0], optimizer=optimizer)


@on_tensorflow
def test_those_that_add_up_in_variables_are_read_before_they_are_cleared(tmp_path):
    class Adding(keras.Model):
        def compile(self, *args, **kwargs):
            super().compile(*args, **kwargs)
            self.optimizer.build(self.trainable_weights)
            vars(self)["sums"] = [tf.Variable(one * 0) for one in self.get_weights()]

        def loss_of(self, x, y):
            return ops.mean((self(x) - y) ** 2)

        def train_step(self, data):
            for total, one in zip(self.sums, in_halves(self, *data[:2])[1], strict=True):
                total.assign_add(one)
            self.optimizer.apply(self.sums)
            for total in self.sums:
                total.assign(tf.zeros_like(total))
            return {}

    def make():
        model = mlp()
        return Adding(model.inputs[0], model.outputs[0])

    run, _ = check_weight_gradients(tmp_path, make)
    assert "loss" not in run.curves


@on_tensorflow
def test_beside_a_pass_that_is_seen(tmp_path):
    def partly_hidden(model, x, y):
        with tf.GradientTape() as tape:
            loss = model.loss_of(x, y)
        last = tape.gradient(loss, model.trainable_weights[2:])
        first = in_halves(model, x, y)[1][:2]
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)
        model.optimizer.apply(first, model.trainable_weights[:2])
        model.optimizer.apply(last, model.trainable_weights[2:])
        return loss, []

    check(tmp_path, partly_hidden)


@on_tensorflow
@pytest.mark.parametrize("is_traced", [True, False])
def test_those_that_another_function_applies_are_logged_once(tmp_path, is_traced):
    model = stepping(by_tape)()
    model.compile("sgd")
    model.optimizer.build(model.trainable_weights)
    take, apply = tf.function(by_tape), tf.function(model.optimizer.apply)

    def step(x, y):
        apply(take(model, x, y)[1])

    with ll.watch(tf.function(step) if is_traced else step, tmp_path, model=model) as watched:
        watched(tf.ones((6, 4)), tf.ones((6, 2)))
    run = ll.read(tmp_path)
    assert sorted(run.names("weight_gradient")) == sorted(run.names("weight"))


@pytest.mark.parametrize("trap", [nans.forward_trap, nans.backward_trap])
def test_a_nan_gets_its_step_and_no_layer(tmp_path, trap):
    origin = nans.origin_of(tmp_path, stepping(BLIND[0], nans.trapped(trap)))
    assert nans.place(origin) == ("unknown", None)
    assert "one plain forward and backward pass" in ll.diagnose(tmp_path)[0].advice


@on_tensorflow
def test_a_nan_beside_a_hidden_backward_pass(tmp_path):
    def origin_of(trap):
        return nans.origin_of(tmp_path / trap.__name__, stepping(by_jacobian, nans.trapped(trap)))

    assert nans.place(origin_of(nans.forward_trap)) == ("forward", "trap")
    backward = origin_of(nans.backward_trap)
    assert nans.place(backward) == ("unknown", None)
    assert "in the backward pass, in first or after it" in backward.sentence()


@on_tensorflow
def test_the_logs_alone_blame_no_layer_for_it_either(tmp_path):
    make = stepping(by_jacobian, nans.trapped(nans.backward_trap))
    nans.origin_of(tmp_path, make, options={"trace_nan": False, "every": nans.STEP})
    finding = ll.diagnose(tmp_path)[0]
    assert (finding.step, finding.layer) == (nans.STEP, None)
    assert "in first or after it" in finding.message
    assert "every=1" not in finding.advice
