"""What the callback and `watch` share: one training, from its first step to its last."""
