"""From users' files to canonical records. Reading files imports no TensorFlow."""
