"""What the cases need of Keras' back end, which `KERAS_BACKEND` chooses."""

from typing import Any

from tb_layerlens.backends.keras.private import backend_in_use


class LeftOutError(Exception):
    """The back end cannot train the case, with LayerLens or without."""


def leave_out_on(*backends: str) -> None:
    if backend_in_use() in backends:
        raise LeftOutError


def tensorflow() -> Any:
    """For a hand-written step."""
    leave_out_on("jax", "torch")
    import tensorflow

    return tensorflow


def set_up_for_small_networks() -> None:
    """They gain nothing from threads or from optimising their graphs."""
    if backend_in_use() == "tensorflow":
        config = tensorflow().config
        config.threading.set_intra_op_parallelism_threads(1)
        config.threading.set_inter_op_parallelism_threads(1)
        config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    elif backend_in_use() == "torch":
        import torch

        torch.set_num_threads(1)
