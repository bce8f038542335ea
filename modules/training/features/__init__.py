"""A frozen encoder runs once: its features are kept on disk, and the decoder trains on them."""
