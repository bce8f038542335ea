"""The formats of a model: the SavedModel, the ONNX graph, an exported file, and the card that each carries."""
