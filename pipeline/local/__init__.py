"""One run on this machine."""
