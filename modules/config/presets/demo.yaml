# What the demo uses, where no length or no model is given.
model:
  depth: 3
train:
  steps: 150
  time_budget: 60s
