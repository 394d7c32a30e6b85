"""The probe of a plain function of JAX's arrays, with its taps. It needs no Keras."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from tb_layerlens.backends import hooks
from tb_layerlens.backends.attributes import Undo
from tb_layerlens.backends.functions import FunctionCall, TapNames
from tb_layerlens.backends.jax.catching import Catcher
from tb_layerlens.backends.jax.cuts import noting_cuts
from tb_layerlens.backends.jax.listener import OP_TARGETS
from tb_layerlens.backends.keras.private import value_of
from tb_layerlens.backends.keras.sightings import is_float
from tb_layerlens.backends.keras.unchanged import layers_unchanged
from tb_layerlens.capture.probing import Probe, Target, as_arrays, checked_target, log_arrays
from tb_layerlens.errors import LayerLensWarning, listing
from tb_layerlens.options import Options
from tb_layerlens.records.measurement import Array


def probe(call: FunctionCall, target: Target | None, options: Options, is_logged: bool) -> Probe:
    def label(name: str, path: Any) -> str:
        return f"{name}:{jax.tree_util.keystr(path, simple=True, separator=':')}" if path else name

    leaves = {
        label(name, path): jnp.asarray(leaf)
        for name, nest in call.arguments.items()
        for path, leaf in jax.tree.leaves_with_path(nest)
        if isinstance(leaf, np.ndarray | jax.Array)
    }
    floats = {name: one for name, one in leaves.items() if is_float(one)}
    taps, cut_off = _Taps(), set[int]()

    def forward(token: Any, *values: Any) -> tuple[Any, Any]:
        nonlocal cut_off
        values, cut_off = noting_cuts(values)
        given = leaves | dict(zip(floats, map(taps.catcher.prepared, values), strict=True))
        arguments = {
            name: jax.tree.map_with_path(lambda at, old, n=name: given.get(label(n, at), old), nest)
            for name, nest in call.arguments.items()
        }
        taps.begin(token)
        with hooks.Installed(OP_TARGETS), hooks.Listening(taps), layers_unchanged(_undoing):
            outputs = call.run(arguments)
            total = checked_target(target(outputs), (jax.Array,)) if target else _sum_of(outputs)
        return total.reshape(()), (outputs, list(taps.values.values()))

    # A jitted function would not run its Python again, and its taps would go unheard.
    with jax.disable_jit():
        (total, (outputs, tapped)), (_, *gradients) = jax.value_and_grad(
            forward, range(len(floats) + 1), has_aux=True
        )(0.0, *floats.values())
    if taps.out_of_reach:
        message = (
            f"The probe leaves out the taps {listing(list(taps.out_of_reach))}: they lie within "
            "vmap, checkpoint or an inner gradient. Tap the result of that function instead."
        )
        warnings.warn(message, LayerLensWarning, stacklevel=3)
    seen = Probe(
        dict(zip(taps.values, map(np.array, tapped), strict=True)),
        {name: taps.gradients[name] for name in taps.values if name in taps.gradients},
        {name: np.array(gradients[at]) for at, name in enumerate(floats) if at not in cut_off},
        {},
        float(total),
        as_arrays(outputs, np.array),
    )
    if is_logged:
        log_arrays(seen, options)
    return seen


def _undoing(variable: Any) -> Undo:
    """Else a layer such as a batch normalisation would be left holding tracers."""
    value = value_of(variable)
    return lambda: value is None or variable.assign(value)


def _sum_of(outputs: Any) -> Any:
    floats = (one for one in map(jnp.asarray, jax.tree.leaves(outputs)) if is_float(one))
    return sum(
        (one.sum(dtype=jnp.promote_types(one.dtype, "float32")) for one in floats), jnp.zeros(())
    )


class _Taps:
    """The listener. A tapped array is made to depend on `token`, so that gradients reach it."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.gradients: dict[str, Array] = {}
        self.out_of_reach: dict[str, None] = {}
        self.catcher = Catcher()
        self._names = TapNames((jax.Array,))

    def begin(self, token: Any) -> None:
        self._token, self._trace = token, get_opaque_trace_state()

    def bind(self, original: hooks.Original, /, *args: Any, **params: Any) -> Any:
        result = original(*args, **params)
        if get_opaque_trace_state() != self._trace:
            return result
        with hooks.Listening(None):
            return jax.tree.map(self.catcher.prepared, result)

    def tap(self, name: str, nest: Any, is_attention: bool) -> Any:
        if get_opaque_trace_state() != self._trace:
            self.out_of_reach[name] = None
            return nest
        caught = {id(one): self._catch(own, one) for own, one in self._names.of(name, nest)}
        return jax.tree.map(lambda one: caught.get(id(one), one), nest)

    def _catch(self, name: str, array: Any) -> Any:
        gradients = self.gradients  # With `self`, all the arrays would be held in a cycle.

        def receive(gradient: Any) -> None:
            gradients[name] = np.array(gradient)

        self.values[name] = array
        if not is_float(array):
            return array
        with hooks.Listening(None):
            return self.catcher.caught(array, self._token, receive)
