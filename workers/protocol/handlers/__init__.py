"""Handlers of the protocol commands, one module for each record type."""
