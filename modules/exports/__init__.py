"""Portable files of a model: ONNX and LiteRT, each checked before it is written."""
