"""Telling webhooks what has happened."""
