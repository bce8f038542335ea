"""What runs inside TensorFlow Model Analysis, in the Evaluator."""
