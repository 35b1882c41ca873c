"""Megatron's `.bin` and `.idx` format: writing, reading and comparing it."""
