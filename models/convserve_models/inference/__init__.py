"""Running a bundle, with no transport and no metrics. It needs neither torch nor onnx."""
