"""`python -m ireefleet`."""

from ireefleet.cli import main

main()
