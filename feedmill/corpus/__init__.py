"""Text to Megatron datasets: the jobs `tokenize` and `merge`."""
