"""Prefect tasks: thin wrappers that add names, retries and the Cached state to library calls."""
