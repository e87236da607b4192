"""From a detector to a Triton model repository."""
