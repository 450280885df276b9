"""An ONNX model as the subject of an audit."""
