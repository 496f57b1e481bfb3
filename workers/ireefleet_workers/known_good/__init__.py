"""The small suite that every sound device passes. Like the runner, it needs only numpy."""
