"""Executors carry the scheduler's orders to nodes, and bring events back."""
