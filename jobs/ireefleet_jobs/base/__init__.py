"""What every other part uses: values, errors, text, units, outcomes and faults."""
