"""The `nebula` command: turns a job into ONNX and tensor files, and calls the C++ tools."""

__version__ = "0.2.0"
