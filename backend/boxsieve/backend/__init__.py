"""What Triton loads: its requests, tensors and metrics, translated to and from steps."""
