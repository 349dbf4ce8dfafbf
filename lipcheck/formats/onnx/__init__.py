"""ONNX files, read directly into a Graph and written back with stored tensors changed."""
