"""One line in `model.fit`. Run: python -m demo.with_fit"""

import keras

import tb_layerlens as ll
from demo.digits import digits

(x, y), _ = digits()
model = keras.Sequential(
    [keras.layers.Flatten(), keras.layers.Dense(32, "relu"), keras.layers.Dense(10, "softmax")]
)
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(x, y, epochs=3, callbacks=[ll.LayerLens("logs/with_fit")])
