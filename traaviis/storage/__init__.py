"""Canonical JSON, content ids, file trees, snapshots and archives."""
