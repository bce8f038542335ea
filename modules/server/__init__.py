"""`maskline serve`: the live model behind HTTP."""
