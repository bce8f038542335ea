"""From mask values to classes."""
