"""Small runs whose every value is known, and a check of all that a reader serves of them."""

import zlib
from pathlib import Path

import numpy as np
import pytest

import tb_layerlens as ll

TENSORS = {
    ("block/conv", "activation"): (2, 5, 3),
    ("block/conv", "activation_gradient"): (2, 5, 3),
    ("block/conv/kernel", "weight"): (7, 3),
    ("head", "activation"): (2, 4),
}


def values(name, kind, step, seed=0):
    generator = np.random.default_rng([zlib.crc32(f"{name} {kind}".encode()), step, seed])
    return generator.normal(step, 1, TENSORS[name, kind]).astype(np.float32)


def add_step(writer, step, seed=0):
    for name, kind in TENSORS:
        writer.add(name, kind, values(name, kind, step, seed), step)


def write_run(log_dir, steps=range(6), seed=0, **options):
    with ll.Writer(log_dir, strict=True, **options) as writer:
        for step in steps:
            add_step(writer, step, seed)
    return log_dir


def event_files(log_dir):
    return sorted(Path(log_dir).rglob("events.out.tfevents.*"))


def snapshot_files(log_dir):
    return sorted(Path(log_dir).rglob("*.safetensors"))


def served(run, steps, seed=0):
    """Asserts that whatever `run` answers is right; returns the (query, step) answered in full."""
    answered = set()
    for step in steps:
        for query in (_stats, _histogram, _tensor):
            outcomes = [_ask(query, run, name, kind, step, seed) for name, kind in TENSORS]
            if all(outcomes):
                answered.add((query.__name__.lstrip("_"), step))
    return answered


def everything(steps, snapshot_steps):
    """What `served` returns for an undamaged run."""
    by_step = {(query, step) for query in ("stats", "histogram") for step in steps}
    return by_step | {("tensor", step) for step in snapshot_steps}


def _ask(query, run, name, kind, step, seed):
    try:
        query(run, name, kind, step, values(name, kind, step, seed).astype(np.float64))
    except ll.NotLoggedError:
        return False
    return True


def _stats(run, name, kind, step, array):
    stats = run.stats(name, kind, step)
    assert (stats.count, stats.nan, stats.inf, stats.zero) == (array.size, 0, 0, 0)
    assert (stats.min, stats.max) == (array.min(), array.max())
    assert (stats.mean, stats.std) == pytest.approx((array.mean(), array.std()), rel=1e-9)


def _histogram(run, name, kind, step, array):
    counts, edges = run.histogram(name, kind, step)
    assert (edges[0], edges[-1]) == (array.min(), array.max())
    assert counts.tolist() == np.histogram(array, edges)[0].tolist()


def _tensor(run, name, kind, step, array):
    assert np.array_equal(run.tensor(name, kind, step), array)
