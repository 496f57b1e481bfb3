"""What every other part uses: settings, logs, safe writing and supervised processes."""
