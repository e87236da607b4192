"""Writing the configs of Triton's models."""
