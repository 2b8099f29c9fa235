"""Detect a repository's projects, and the commands that install and test them."""
