"""No layers: a 1-10-1 network of matmuls fits y = x² − 0.5. Run: python -m demo.with_taps"""

import tensorflow as tf

import tb_layerlens as ll

tf.random.set_seed(0)
with tf.name_scope("layer1"):
    w1 = tf.Variable(tf.random.normal((1, 10)), name="weights")
    b1 = tf.Variable(tf.fill([10], 0.1), name="biases")
with tf.name_scope("layer2"):
    w2 = tf.Variable(tf.random.normal((10, 1), stddev=0.3), name="weights")
    b2 = tf.Variable(tf.fill([1], 0.1), name="biases")
variables = [w1, b1, w2, b2]


@tf.function
def train_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        hidden = ll.tap("layer1", tf.nn.relu(x @ w1 + b1))
        prediction = ll.tap("layer2", hidden @ w2 + b2)
        loss = tf.reduce_mean((prediction - y) ** 2)
    for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
        variable.assign_sub(0.1 * gradient)
    return loss


inputs = tf.linspace(-1.0, 1.0, 300)[:, None]
with ll.watch(train_step, "logs/with_taps") as step:
    for _ in range(500):
        last_loss = step(inputs, inputs**2 - 0.5)
print(f"loss {last_loss:.5f}")
