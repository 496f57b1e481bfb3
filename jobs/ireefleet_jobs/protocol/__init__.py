"""What passes between the scheduler and a node."""
