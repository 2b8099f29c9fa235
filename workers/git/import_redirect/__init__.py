"""This directory is added to the PYTHONPATH of workers' commands and of checks."""
