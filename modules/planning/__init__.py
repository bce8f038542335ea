"""The planner: fills in what the user left open, from the data and the machine."""
