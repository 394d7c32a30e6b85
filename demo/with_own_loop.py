"""A hand-written training loop. Run: python -m demo.with_own_loop"""

import keras
import tensorflow as tf

import tb_layerlens as ll
from demo.digits import digits

examples, _ = digits()
layers = [keras.layers.Flatten(), keras.layers.Dense(32, "relu"), keras.layers.Dense(10)]
model = keras.Sequential([keras.Input((8, 8, 1)), *layers])
optimizer = keras.optimizers.Adam()
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@tf.function
def train_step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        loss = cross_entropy(labels, model(images, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


with ll.watch(train_step, "logs/with_own_loop", model) as step:
    for batch in tf.data.Dataset.from_tensor_slices(examples).batch(32).repeat(3):
        last_loss = step(*batch)
print(f"loss {last_loss:.3f}")
