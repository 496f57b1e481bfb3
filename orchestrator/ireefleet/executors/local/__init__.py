"""The executor for one machine. It needs no Ray."""
