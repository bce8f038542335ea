"""TensorFlow functions that Transform and the served model share."""
