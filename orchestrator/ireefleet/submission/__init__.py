"""From files, folders and suites on the user's machine to one submission."""
