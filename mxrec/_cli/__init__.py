"""The `mxrec` command, with a module for each subcommand."""
