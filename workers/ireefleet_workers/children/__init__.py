"""Foreign code runs in children: under a deadline and a memory cap, and without our secrets."""
