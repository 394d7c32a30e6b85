"""One rule a file. Each has `RULE`, `CHECKS` and `check(evidence)`."""
