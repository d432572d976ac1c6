"""The public functions: their signatures, their docstrings, and how a call reaches a device."""
