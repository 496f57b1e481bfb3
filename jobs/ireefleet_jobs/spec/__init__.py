"""What users write: job files, and the same in Python."""
