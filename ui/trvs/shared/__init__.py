"""Options and output helpers shared by the `trvs` subcommands."""
