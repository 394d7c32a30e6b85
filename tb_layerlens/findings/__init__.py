"""Which layer went wrong, at which step, and why: worked out from the logs alone."""
