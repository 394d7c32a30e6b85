"""Runs a TensorFlow step and hands back named measurements."""
