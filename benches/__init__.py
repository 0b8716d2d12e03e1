"""Times glow-onnxifi beside ONNX Runtime and OpenVINO. `python -m benches --help` lists the options."""
