"""Nodes and their devices: what was probed, and how healthy each is."""
