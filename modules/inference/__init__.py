"""Runs a model on images and writes what it finds, with no TensorFlow wherever another runtime will do."""
