"""Hold an ONNX graph to the module that it was exported from."""
