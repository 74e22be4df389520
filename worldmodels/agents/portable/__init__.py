"""An agent as torch operations alone, from raw observation to action, for ONNX."""
