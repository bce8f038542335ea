"""Makes ONNX, int8 and LiteRT files of a model, and checks each before it is written."""
