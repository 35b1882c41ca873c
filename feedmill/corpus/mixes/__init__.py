"""A mix of sources: its blend, and its parts when it is not merged."""
