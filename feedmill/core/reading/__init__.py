"""Choosing input files, cutting them into subsets, and reading those."""
