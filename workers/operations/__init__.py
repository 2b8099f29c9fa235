"""User operations: hand off, control, land, clean, audit, plan and export."""
