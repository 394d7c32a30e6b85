"""One module for each subcommand of `layerlens`: `add_arguments(parser)` and `run(args)`."""
