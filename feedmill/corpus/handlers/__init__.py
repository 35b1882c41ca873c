"""Handlers: each turns one kind of record into tokens."""
