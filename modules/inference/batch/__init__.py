"""`maskline predict`: from many image files to mask files."""
