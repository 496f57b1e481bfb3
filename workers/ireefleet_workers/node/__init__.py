"""The process that takes a scheduler's orders and answers them."""
