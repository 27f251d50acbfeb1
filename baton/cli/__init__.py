"""The `baton` command line: argument parsing, and the commands that are not services."""
