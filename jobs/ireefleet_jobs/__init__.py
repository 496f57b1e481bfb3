"""The vocabulary of ireefleet, as values and pure functions."""
