"""Ray carries out what the scheduler decides: membership, transport and failure detection."""
