# NVIDIA's UNet_Industrial recipe, for one DAGM 2007 class at a time.
#   maskline run --config nvidia-dagm --data DAGM/Class1
model:
  architecture: nvidia-tiny
  input_size: 512
  activation: relu
  initialiser: he_uniform
  input_normalisation: zero_centered
  thresholds: 0.5
  min_region: 0
train:
  steps: 2500
  batch_size: 16
  loss: adaptive
  overlap_background: false
  optimiser: centered_rmsprop
  learning_rate: 0.0001
  square_decay: 0.9
  momentum: 0.8
  epsilon: 1e-10
  weight_decay: 0.00001
  schedule: step
  decay_steps: 500
  decay_factor: 0.8
  warmup: 0
  keep: last
  class_balance: 0
  foreground_share: 0
  augment: {flip_horizontal: true, flip_vertical: false, quarter_turns: true, zoom: 0, brightness: 0, contrast: 0}
  input: {images: with_foreground}
