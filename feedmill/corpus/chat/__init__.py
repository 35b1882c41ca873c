"""Conversations through the tokenizer's own chat template."""
