"""feedmill prepares the data that training jobs eat."""

__version__ = "0.1.0"
