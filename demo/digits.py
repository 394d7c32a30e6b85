"""The 1,797 handwritten digits that come with scikit-learn, as 8 × 8 images."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

Examples = tuple[np.ndarray, np.ndarray]


def digits() -> tuple[Examples, Examples]:
    """Images in [0, 1] with their labels: 1,280 for training, and the rest for validation."""
    data = load_digits()
    images = (data.images[..., None] / 16).astype(np.float32)
    x, x_validation, y, y_validation = train_test_split(
        images, data.target, train_size=1_280, random_state=0, stratify=data.target
    )
    return (x, y), (x_validation, y_validation)
