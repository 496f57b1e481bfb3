"""Bundles: single files that run on a machine which has no ireefleet and no network.

`making` writes one. For one that carries a job, `launcher` unpacks it and `running` is its program.
"""
