"""What a run says: its manifest, its summary and its page."""
