"""No framework: linear regression in NumPy. Run: python -m demo.with_writer"""

import numpy as np

import tb_layerlens as ll
from demo.digits import digits

(images, y), _ = digits()
x, kernel = images.reshape(len(images), -1), np.zeros(64)
with ll.Writer("logs/with_writer") as writer:
    for step in range(100):
        prediction = x @ kernel
        gradient = 2 * x.T @ (prediction - y) / len(x)
        writer.add("linear", "activation", prediction, step)
        writer.add("linear/kernel", "weight", kernel, step)
        writer.add("linear/kernel", "weight_gradient", gradient, step)
        kernel -= 0.05 * gradient
