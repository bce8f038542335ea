# Azure ML's Oxford Pets recipe.
#   maskline run --config azure-pets --data oxford-pets
model:
  architecture: xception
  input_size: 160
  initialiser: glorot_uniform
  input_normalisation: none
  thresholds: 0.5
  min_region: 0
train:
  epochs: 7
  batch_size: 64
  loss: cross_entropy
  optimiser: rmsprop
  learning_rate: 0.001
  schedule: constant
  warmup: 0
  class_balance: 0
  foreground_share: 0
  augment: {flip_horizontal: false, flip_vertical: false, zoom: 0, brightness: 0, contrast: 0}
