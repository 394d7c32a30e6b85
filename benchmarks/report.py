"""The size of the one-page report of a long training of ResNet50 on scikit-learn's digits.

    python -m benchmarks.report [FOLDER]

Logs and report stay in FOLDER, and logs that are already there are used.
"""

import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from sklearn.datasets import load_digits

import tb_layerlens as ll
from benchmarks.training_models import resnet50
from tb_layerlens import cli

STEPS = 900  # More than the defaults log in a million.
BATCH = 16


def train(log_dir: Path) -> None:
    keras.utils.set_random_seed(0)
    x, y = load_digits(return_X_y=True)
    images = np.kron(x.reshape(-1, 8, 8, 1) / 16, np.ones((1, 4, 4, 3))).astype("float32")
    rows = np.random.default_rng(0).integers(len(x), size=STEPS * BATCH)
    model, _ = resnet50()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    lens = ll.LayerLens(log_dir, every=1, strict=True)
    model.fit(images[rows], y[rows], BATCH, verbose=0, callbacks=[lens])


def main(folder: Path) -> None:
    logs, report = folder / "resnet50", folder / "report.html"
    if not logs.exists():
        train(logs)
    began = time.perf_counter()
    cli.main(["report", str(logs), "-o", str(report)])
    seconds, megabytes = time.perf_counter() - began, report.stat().st_size / 1e6
    print(f"ResNet50, {STEPS} logged steps: {megabytes:.1f} MB in {seconds:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
