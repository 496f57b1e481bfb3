"""Reports and listings, rendered for people and for programs."""
