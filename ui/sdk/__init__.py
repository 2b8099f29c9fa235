"""The Python SDK, and the configuration and serialization that the command line also uses."""
