"""Bundles: single files that run on a machine which has no ireefleet and no network.

`device_check` writes a small one that only checks the machine's devices. The rest is about those
that carry a job: `making` writes one, `launcher` unpacks it, and `running` is its program.
"""
