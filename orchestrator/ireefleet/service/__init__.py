"""What one user may do with a store."""
