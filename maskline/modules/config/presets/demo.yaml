# The length of the demo, where none is given.
train:
  steps: 150
  time_budget: 60s
