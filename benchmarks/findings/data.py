"""The tasks: scikit-learn's data sets, in the forms that the networks take."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from sklearn import datasets

from tb_layerlens.records.measurement import Array

_TEST_SHARE = 0.2
_CONTEXT = 12


@dataclass(frozen=True)
class Task:
    x: Array
    y: Array
    classes: int = 0
    """0 for a regression."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape[1:]

    def scaled(self, factor: float) -> "Task":
        return replace(self, x=self.x * factor)

    def standardised(self) -> "Task":
        return replace(self, x=_standard(self.x))

    def reshaped(self, *shape: int) -> "Task":
        return replace(self, x=self.x.reshape(-1, *shape))

    def reconstruction(self) -> "Task":
        return Task(self.x, self.x)

    def batches(self, steps: int, batch: int, seed: int) -> tuple[Array, Array]:
        """The training examples in the order used, so that a fault can be put in a known batch."""
        rows = np.random.default_rng(seed).choice(self._split()[0], steps * batch)
        return self.x[rows], self.y[rows]

    def test(self) -> tuple[Array, Array]:
        rows = self._split()[1]
        return self.x[rows], self.y[rows]

    def skill(self, predicted: Array) -> float:
        """The share of a constant guess's test error that is gone: 0 is chance and 1 is perfect."""
        y = self.test()[1]
        predicted = predicted.astype(np.float64)
        if not self.classes:
            return float(1 - np.mean((predicted - y) ** 2) / np.mean((y - y.mean(axis=0)) ** 2))
        chosen = predicted.argmax(-1) if predicted.shape[-1] > 1 else predicted[:, 0] > 0.5
        return float(1 - np.mean(chosen != y) / (1 - np.bincount(y).max() / len(y)))

    def _split(self) -> list[Array]:
        rows = np.random.default_rng(0).permutation(len(self.x))
        return np.split(rows, [round(len(rows) * (1 - _TEST_SHARE))])


def _standard(values: Array) -> Array:
    scaled: Array = (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-6)
    return scaled.astype(np.float32)


@cache
def labelled(name: str) -> Task:
    """`wine`, `iris`, `breast_cancer` or `digits`, as measured."""
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return Task(x.astype(np.float32), y, int(y.max()) + 1)


def digits() -> Task:
    return labelled("digits").scaled(1 / 16)


def images() -> Task:
    return digits().reshaped(8, 8, 1)


def rows() -> Task:
    """Each digit as a sequence of its eight rows."""
    return digits().reshaped(8, 8)


def wine() -> Task:
    return labelled("wine").standardised()


def cancer() -> Task:
    return labelled("breast_cancer").standardised()


def diabetes(*, raw_targets: bool = False) -> Task:
    x, y = datasets.load_diabetes(return_X_y=True)
    return Task(_standard(x), (y if raw_targets else _standard(y)).astype(np.float32)[:, None])


def moons() -> Task:
    x, y = datasets.make_moons(2_000, noise=0.15, random_state=0)
    return Task(x.astype(np.float32), y, 2)


def friedman() -> Task:
    x, y = datasets.make_friedman1(2_000, noise=1.0, random_state=0)
    return Task(_standard(x), _standard(y)[:, None])


def tokens() -> Task:
    """Each digit as 16 tokens: where a 2×2 patch lies, and which of its pixels are on."""
    on = digits().x.reshape(-1, 4, 2, 4, 2) > 0.5
    codes = np.einsum("nyixj,ij->nyx", on.astype(np.int32), np.array([[1, 2], [4, 8]], np.int32))
    return replace(digits(), x=codes.reshape(-1, 16) + 16 * np.arange(16, dtype=np.int32) + 1)


@cache
def text() -> Task:
    """The next character in the data sets' own descriptions."""
    names = ("iris", "wine", "digits", "breast_cancer", "diabetes")
    words = " ".join(getattr(datasets, f"load_{name}")().DESCR for name in names).lower().split()
    letters, codes = np.unique(list(" ".join(words)), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(codes.astype(np.int32), _CONTEXT + 1)
    return Task(windows[:, :-1], windows[:, -1], len(letters))
