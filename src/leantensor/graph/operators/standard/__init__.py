"""The operators of ONNX's own domain. Importing a module registers its operators."""
