"""Traces that hold one test's graphs alone."""

from contextlib import contextmanager

import tensorflow as tf
from tensorflow.python.eager import context


@contextmanager
def exported_trace(name, step):
    tf.summary.trace_on()
    try:
        yield
        tf.summary.trace_export(name, step=step)
    finally:
        tf.summary.trace_off()
        # TensorFlow goes on collecting after that, and would put later graphs in the next trace.
        context.disable_graph_collection()
        context.export_run_metadata()
