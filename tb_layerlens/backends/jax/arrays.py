"""JAX's arrays as the core's `Arrays`, and as a `Dialect`."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from tb_layerlens.backends.jax import kernel, stacks
from tb_layerlens.backends.jax.processes import processes
from tb_layerlens.backends.keras.dense.arrays import DenseArrays, is_real
from tb_layerlens.capture.device.placement import is_forced, is_small
from tb_layerlens.capture.protocols import Memory
from tb_layerlens.records.measurement import Array
from tb_layerlens.records.structure import Shape


class JaxArrays(DenseArrays):
    """`value_of` gives a variable's array, which during `fit` only the training's state holds."""

    summarize, summarize_all = staticmethod(kernel.summarize), staticmethod(stacks.summarize_all)

    def __init__(self, value_of: Callable[[Any], Any]) -> None:
        self._value_of = value_of

    @property
    def has_devices(self) -> bool:
        return jax.default_backend() != "cpu" or jax.device_count() > 1 or is_forced()

    def read(self, variables: Sequence[Any], copy: bool = True) -> list[Any]:
        values = list(map(self._value_of, variables))
        return self.copies(values) if copy else values

    def copies(self, tensors: Sequence[Any]) -> list[Any]:
        """On a device even a logged step takes over the memory of its state."""
        if not self.has_devices:
            return list(tensors)
        is_one_call = len(set(map(self.device_of, tensors))) == 1
        return copy_of(list(tensors)) if is_one_call else list(map(copy_of, tensors))

    def to_numpy(self, tensor: Any) -> Array:
        if not (is_local(tensor) or tensor.is_fully_replicated):
            tensor = multihost_utils.process_allgather(tensor, tiled=True)
        return np.asarray(tensor)

    def all_finite(self, tensors: Sequence[Any], may_be_infinite: bool) -> Any:
        check = _all_finite(list(tensors), may_be_infinite, len(tensors[0].devices()) == 1)
        check.copy_to_host_async()
        return check

    def device_of(self, tensor: Any) -> Hashable:
        """Shards on several CPUs count as on a device, so that they are not gathered either."""
        if isinstance(tensor, jax.core.Tracer):
            return "the trace's"
        if not isinstance(tensor, jax.Array):
            return None
        devices = frozenset(tensor.sharding.device_set)
        return None if _are_the_host(devices) and not is_forced() else devices

    def join(self, groups: Sequence[Sequence[Any]]) -> Any:
        mesh = getattr(groups[0][0].sharding, "mesh", None)
        joined = _join(groups, mesh and NamedSharding(mesh, PartitionSpec()))
        if mesh or [one.platform for one in joined.devices()] != ["gpu"]:
            return joined
        # Into ordinary memory, the transfer takes five times as long.
        return jax.device_put(joined, joined.sharding.with_memory_kind("pinned_host"))

    def memory(self) -> Memory:
        if len(processes()) > 1:  # Each would choose otherwise by its own figures.
            return Memory()
        stats = (device.memory_stats() or {} for device in jax.local_devices())
        return max(
            Memory(one.get("peak_bytes_in_use", 0), one.get("bytes_limit") or math.inf)
            for one in stats
        )

    def is_out_of_memory(self, error: BaseException) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)


@jax.jit
def copy_of(nest: Any) -> Any:
    """One dispatch, which is also several times faster than that of `jnp.copy`."""
    return jax.tree.map(jnp.copy, nest)


@functools.lru_cache(maxsize=64)
def _are_the_host(devices: frozenset[Any]) -> bool:
    return [one.platform for one in devices] == ["cpu"]


def is_local(tensor: Any) -> bool:
    """Whether no other process holds any of it."""
    return bool(getattr(tensor, "is_fully_addressable", True))


def free_bytes(array: Any) -> int | None:
    """On the fullest of its devices. None if they do not all tell."""
    if not is_local(array):
        return None
    stats = (device.memory_stats() or {} for device in array.sharding.addressable_devices)
    free = (one["bytes_limit"] - one["bytes_in_use"] for one in stats if one.get("bytes_limit"))
    return min(free, default=None)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _all_finite(tensors: Sequence[Any], may_be_infinite: bool, is_on_one_device: bool) -> Any:
    checks = [~jnp.isnan(one) if may_be_infinite else jnp.isfinite(one) for one in tensors]
    if is_on_one_device and (small := [one for one in checks if is_small(one.shape)]):
        # Without the barrier, XLA takes them apart again and launches a kernel for each.
        joined = jax.lax.optimization_barrier(kernel.vector_of(small))
        checks = [joined, *(one for one in checks if not is_small(one.shape))]
    return jnp.stack([one.all() for one in checks]).all()


@functools.partial(jax.jit, static_argnums=1)
def _join(groups: Sequence[Sequence[Any]], whole: NamedSharding | None) -> Any:
    if whole:  # XLA would share out the vector, and warn of each part that it must move for that.
        groups = jax.lax.with_sharding_constraint(groups, whole)
    return jnp.concatenate([kernel.vector_of(own).view(np.uint8) for own in groups])


class JaxDialect:
    """A listener holds on to every tensor whose key it takes, so their ids are not used again."""

    types: tuple[type, ...] = (jax.Array,)

    def key(self, tensor: Any) -> int:
        return id(tensor)

    def values(self, tensor: Any) -> Any:
        return tensor

    def shape(self, tensor: Any) -> Shape:
        return tuple(tensor.shape)

    def is_dense(self, tensor: Any) -> bool:
        return isinstance(tensor, np.ndarray | jax.Array) and is_real(tensor)


DIALECT = JaxDialect()
