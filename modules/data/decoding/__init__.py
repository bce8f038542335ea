"""From a file's bytes to pixels and mask values."""
