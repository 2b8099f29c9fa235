"""Code shared by the command lines: subcommand loading, argparse options and output."""
