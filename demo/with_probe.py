"""One look at one batch, with no training. Run: python -m demo.with_probe"""

import keras

import tb_layerlens as ll
from demo.digits import digits

(x, _), _ = digits()
model = keras.Sequential([keras.layers.Conv2D(4, 3), keras.layers.ReLU(), keras.layers.Flatten()])
seen = ll.probe(model, x[:8], log_dir="logs/with_probe")
for name, output in seen.activations.items():
    print(name, output.shape, f"mean input gradient {seen.input_gradients[name].mean():.3f}")
