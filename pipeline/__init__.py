"""The graph, how it is launched, and what it leaves in a workdir."""
