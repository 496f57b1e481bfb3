"""The devices of this machine: finding them, and locking them."""
