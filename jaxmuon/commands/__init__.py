"""One module for each subcommand, whose `run` takes the parsed arguments."""
