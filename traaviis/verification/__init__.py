"""Test verification shared by the gate and the strict profile."""
