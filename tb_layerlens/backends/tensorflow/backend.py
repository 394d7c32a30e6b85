"""The TensorFlow back end's entry points: `Fit` and `probe`."""

from tb_layerlens.backends.tensorflow.fit import Fit
from tb_layerlens.backends.tensorflow.probe import probe

__all__ = ["Fit", "probe"]
