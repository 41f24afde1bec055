"""Reading, walking and editing an ONNX graph without its weights."""
