"""The training behind `logs/`, once in Keras and once by hand in float64 NumPy.

`logs/` is in format 1, which every later version must read: never write it again. It came from

    python -m tests.reading.format_1.training tests/reading/format_1/logs
"""

import sys
from pathlib import Path

import numpy as np

import tb_layerlens as ll

LOGS = Path(__file__).parent / "logs"
BATCH, RATE, STEPS, RESTART = 6, 0.1, 8, 5


def wave(*shape, pace):
    return np.sin(pace * np.arange(1, np.prod(shape) + 1) ** 1.5).reshape(shape).astype(np.float32)


X, Y = wave(STEPS * BATCH, 4, pace=0.7), wave(STEPS * BATCH, 2, pace=0.3)
INITIAL = {
    "block/hidden/kernel": wave(4, 5, pace=1.1),
    "block/hidden/bias": wave(5, pace=0.9),
    "head/kernel": wave(5, 2, pace=1.3),
    "head/bias": wave(2, pace=0.5),
}


def by_hand():
    """For each step its loss and tensors, and then the final weights."""
    weights, steps = {name: array.astype(float) for name, array in INITIAL.items()}, []
    for x, y in zip(np.split(X, STEPS), np.split(Y, STEPS), strict=True):
        hidden = x @ weights["block/hidden/kernel"] + weights["block/hidden/bias"]
        relu = np.maximum(hidden, 0)
        head = relu @ weights["head/kernel"] + weights["head/bias"]
        at_head = 2 * (head - y) / head.size
        at_relu = at_head @ weights["head/kernel"].T
        at_hidden = at_relu * (hidden > 0)
        layers = ("block/hidden", "block/relu", "block", "head")
        slopes = (x.T @ at_hidden, at_hidden.sum(0), relu.T @ at_head, at_head.sum(0))
        gradients = dict(zip(weights, slopes, strict=True))
        tensors = {
            "activation": dict(zip(layers, (hidden, relu, relu, head), strict=True)),
            "activation_gradient": dict(
                zip(layers, (at_hidden, at_relu, at_relu, at_head), strict=True)
            ),
            "weight": weights,
            "weight_gradient": gradients,
            "update": {name: -RATE * gradient for name, gradient in gradients.items()},
        }
        steps.append((np.mean((head - y) ** 2), tensors))
        weights = {name: array - RATE * gradients[name] for name, array in weights.items()}
    return steps, weights


def build():
    import keras

    inner = [keras.layers.Dense(5, name="hidden"), keras.layers.ReLU(name="relu")]
    layers = [keras.Sequential(inner, name="block"), keras.layers.Dense(2, name="head")]
    model = keras.Sequential([keras.Input((4,), name="x"), *layers], name="model")
    model.set_weights(list(INITIAL.values()))
    model.compile(keras.optimizers.SGD(RATE), "mse")
    return model


def write(log_dir):
    """Two attempts: the second goes on where the first ended."""
    model = build()
    for start, stop in (0, RESTART), (RESTART, STEPS):
        part = slice(start * BATCH, stop * BATCH)
        lens = ll.LayerLens(log_dir, every=1, initial_step=start, strict=True)
        model.fit(X[part], Y[part], BATCH, shuffle=False, verbose=0, callbacks=[lens])


if __name__ == "__main__":
    write(sys.argv[1])
