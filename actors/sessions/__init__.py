"""Session files, in JSONL format version 3."""
