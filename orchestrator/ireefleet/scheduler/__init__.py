"""Decide what runs where and when. The decisions are pure; `engine` alone acts on them."""
