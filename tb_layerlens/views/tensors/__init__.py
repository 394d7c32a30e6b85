"""What the Tensors view needs, as data."""
