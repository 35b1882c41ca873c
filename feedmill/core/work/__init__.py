"""Units of work, their receipts and rejects, and the workers that build them."""
