"""One module for each step. A step takes a request and an `Attempt`, and gives an answer."""
