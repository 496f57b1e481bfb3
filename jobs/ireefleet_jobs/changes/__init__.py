"""What changed from one job to another, and over many."""
