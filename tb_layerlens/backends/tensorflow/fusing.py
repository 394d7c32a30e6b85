"""The device kernel through XLA outside a compiled step, once that has become worth its time.

Piece by piece, a large tensor takes hundreds or thousands of launches. Compiled, it takes ten.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tb_layerlens.backends.tensorflow import kernel, private
from tb_layerlens.capture.device.ops import Source
from tb_layerlens.capture.device.placement import is_small

IS_SAFE = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 20)
"""Earlier versions can end the process if XLA finds no `ptxas`, where these raise an error."""
_CALLS_BEFORE_COMPILING = 64
"""For one form. Compiling pays only if many more follow."""


class Form(NamedTuple):
    """What the tensors that one compilation serves have in common. The specs are a `Source`'s."""

    specs: tuple[Any, ...]
    unit_axis: int | None
    device: str

    @staticmethod
    def of(source: Source, unit_axis: int | None) -> "Form":
        given = source._asdict().items()
        specs = (tf.TensorSpec(x.shape, x.dtype, name) for name, x in given if x is not None)
        return Form(tuple(specs), unit_axis, getattr(source.tensor, "device", ""))

    def shapes(self, rows: int) -> tuple[tuple[int, ...], ...]:
        """With that size for an open first axis. Empty if others are open, or it is small."""
        if not all(spec.shape.rank and spec.shape[1:].is_fully_defined() for spec in self.specs):
            return ()
        shapes = tuple((spec.shape[0] or rows, *spec.shape[1:]) for spec in self.specs)
        return () if is_small(shapes[0]) else shapes


class EagerKernel:
    """For tensors outside a trace, such as the weights."""

    def __init__(self) -> None:
        self._calls: dict[Form, float] = defaultdict(float)

    def summarize(self, source: Source, unit_axis: int | None) -> Any:
        if IS_SAFE:
            self._calls[form := Form.of(source, unit_axis)] += 1
            if self._calls[form] > _CALLS_BEFORE_COMPILING:
                try:
                    with tf.device(form.device), private.off_the_record():
                        return _compiled(form)(*_tensors(source))
                except tf.errors.OpError:  # XLA may lack its tools, or not know the device.
                    self._calls[form] = -math.inf
        return kernel.summarize(source.tensor, unit_axis, source.mask, source.minus)


def prepare(forms: Iterable[Form], rows: int) -> bool:
    """Compiles what `summarize` will use, outside the step, where a failure does no harm.

    False if that is nothing.
    """
    wanted = [form for form in forms if IS_SAFE and form.shapes(rows)]
    for form in wanted:
        with tf.device(form.device), private.off_the_record():
            _either(form, rows)(*map(tf.zeros, form.shapes(rows), (x.dtype for x in form.specs)))
    return bool(wanted)


def summarize(form: Form, source: Source, rows: int) -> Any:
    """Within a trace. It is compiled only for `rows`, since the data may decide an open size."""
    return _either(form, rows)(*_tensors(source))


@functools.lru_cache(maxsize=1_024)
def _either(form: Form, rows: int) -> Any:
    """No branch may state the sizes: the graph optimizer would take them to hold for both."""

    def layerlens_summary_by_shape(*tensors: Any) -> Any:
        pairs = zip(tensors, form.shapes(rows), strict=True)
        # Sizes stay on the host, whereas a GPU would be waited for to combine booleans.
        fits = sum(abs(tf.shape(one)[0] - shape[0]) for one, shape in pairs) == 0
        return tf.cond(fits, lambda: _compiled(form)(*tensors), lambda: _summary(form, tensors))

    return private.shared_function(layerlens_summary_by_shape, form.specs)


@functools.lru_cache(maxsize=1_024)
def _compiled(form: Form) -> Any:
    def layerlens_compiled_summary(*tensors: Any) -> Any:
        return _summary(form, tensors)

    function = tf.function(layerlens_compiled_summary, jit_compile=True, autograph=False)
    with tf.init_scope():
        return function.get_concrete_function(*form.specs)


def _summary(form: Form, tensors: Sequence[Any]) -> Any:
    given = {spec.name: one for spec, one in zip(form.specs, tensors, strict=True)}
    return kernel.summarize(unit_axis=form.unit_axis, **given)


def _tensors(source: Source) -> list[Any]:
    return [tf.convert_to_tensor(one) for one in source if one is not None]
