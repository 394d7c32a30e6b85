"""The summary that a device leaves of a tensor."""
