"""Checks a whole data set, and finds its classes, pixel format and splits."""
