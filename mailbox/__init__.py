"""Mailboxes between actors, and the store of signed messages between processes."""
