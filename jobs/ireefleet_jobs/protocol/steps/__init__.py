"""One module for each `Step`, with its request and its answer.

A node does the step in the module of the same name in `ireefleet_workers.steps`.
"""
