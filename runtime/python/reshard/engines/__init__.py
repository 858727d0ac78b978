"""Drives engines from the trainer: one core, and an adapter for each engine."""
