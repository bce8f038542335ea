# What `maskline run` uses when no data is named and no length is given.
train:
  steps: 150
  time_budget: 60s
