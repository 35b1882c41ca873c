"""Outputs: who owns their files, and how new ones replace them."""
