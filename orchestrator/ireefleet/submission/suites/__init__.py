"""Batches on disk: folders of models, and IREE's own test suites with their configs."""
