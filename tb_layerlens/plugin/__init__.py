"""The TensorBoard plugin. TensorBoard imports `loader` on every start: keep this empty."""
