"""Tensors: their types, their spellings, and where their values come from."""
