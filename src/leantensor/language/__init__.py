"""Language models: their inputs, the decoding loop and its figures. It knows no format."""
