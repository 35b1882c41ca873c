"""A toy job that counts the words of text files."""
