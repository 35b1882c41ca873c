"""From a tokenizer's name to ids: find its files, describe it once, and encode in each worker."""
