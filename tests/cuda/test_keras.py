"""Keras' padding masks reach the kernel for CUDA."""

import keras
import numpy as np
import pytest

import tb_layerlens as ll
from tb_layerlens.records.measurement import Flag

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_padding_is_left_out(tmp_path, tiled):
    layers, random = keras.layers, np.random.default_rng(0)
    embedding = layers.Embedding(9, 260, mask_zero=True, name="words")
    stack = [embedding, layers.GlobalAveragePooling1D(), layers.Dense(1)]
    model = keras.Sequential([keras.Input([16], dtype="int32"), *stack])
    model.compile("sgd", "mse")
    tokens = random.integers(1, 9, (16, 16)) * np.tri(16, dtype=int)
    kept = embedding.get_weights()[0][tokens[tokens > 0]].astype(float)
    model.fit(tokens, np.ones((16, 1)), verbose=0, callbacks=[ll.LayerLens(tmp_path, strict=True)])
    stats = ll.read(tmp_path).stats("words", "activation", 0)
    assert (stats.count, stats.min, stats.max) == (kept.size, kept.min(), kept.max())
    assert stats.std == pytest.approx(kept.std(), 1e-5)
    assert stats.flags & Flag.MASKED
    assert tiled == [(16, 16, 260)] * 2  # With its gradient.
