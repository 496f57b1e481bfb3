"""What to do next for a job. Pure: finished tasks and nodes go in, tasks and results come out."""
