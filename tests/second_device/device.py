"""A PyTorch device that is not the CPU, though the CPU does its work.

As on a GPU, its tensors do not mix with the CPU's and are no NumPy arrays, and their backward pass
runs on a thread of its own. `crossings` lists whatever would have made the host wait for it.
"""

import functools
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)


class _Module(_DummyBackendModule):
    """What `torch.cuda` is to a GPU. It draws random numbers of its own."""

    generator = torch.Generator()
    _initialized = True  # Else activation checkpointing leaves its generator alone.

    def device(self, index):
        return nullcontext()

    def get_rng_state(self, device=0):
        return self.generator.get_state()

    def set_rng_state(self, state, device=0):
        self.generator.set_state(state)

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def initial_seed(self):
        return self.generator.initial_seed()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


_setup_privateuseone_for_python_backend("second", _Module())
DEVICE = torch.device("second", 0)
crossings = []
aten = torch.ops.aten
_COPIES = (aten._to_copy.default, aten.copy_.default)
_WAITS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        own = cls._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
            storage_size=values.untyped_storage().nbytes(),
        )
        own.on_host = values
        return own

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a tensor on a device to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        result = _run(op, *args, **(kwargs or {}))
        if any(isinstance(one, OnDevice) for one in tree_leaves(result)) and op.is_view:
            return return_and_correct_aliasing(op, args, kwargs or {}, result)
        return result


@contextmanager
def _own_generator():
    of_the_cpu = torch.get_rng_state()
    torch.set_rng_state(_Module.generator.get_state())
    yield
    _Module.generator.set_state(torch.get_rng_state())
    torch.set_rng_state(of_the_cpu)


def _run(op, *args, **kwargs):
    tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    strangers = [one for one in tensors if not isinstance(one, OnDevice)]
    leaves = kwargs.get("device") not in (None, DEVICE, torch.device(DEVICE.type))
    if op in _COPIES:
        if strangers or leaves:
            to_host = leaves or not isinstance(args[0], OnDevice)
            crossings.append(("to the host" if to_host else "to the device", tensors[-1].nbytes))
    elif op is aten.index.Tensor:
        if strangers or any(one.dtype == torch.bool for one in tensors[1:]):
            crossings.append((str(op), 0))
    elif any(one.ndim for one in strangers):
        raise RuntimeError(f"{op} expected all tensors to be on the same device")
    elif any(tag in op.tags for tag in _WAITS):
        crossings.append((str(op), 0))

    given = {id(getattr(one, "on_host", one)): one for one in tensors}
    args, kwargs = tree_map_only(OnDevice, lambda one: one.on_host, (args, kwargs))
    kwargs |= {"device": "cpu"} if "device" in kwargs and not leaves else {}
    with _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else nullcontext():
        result = op(*args, **kwargs)

    def wrapped(one):
        if leaves or not isinstance(one, torch.Tensor):
            return one
        return given[id(one)] if id(one) in given else OnDevice(one)

    return tree_map(wrapped, result)


# Any other operation gets a tensor of ours, and so comes to its `__torch_dispatch__`.
_LIBRARY = torch.library.Library("aten", "IMPL")
_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)
for _op in (aten.empty.memory_format, aten.empty_strided.default, *_RANGES):
    _LIBRARY.impl(_op, functools.partial(_run, _op), "PrivateUse1")
_LIBRARY.impl(
    "_copy_from", lambda one, into, *_: _run(aten.copy_.default, into, one), "PrivateUse1"
)
