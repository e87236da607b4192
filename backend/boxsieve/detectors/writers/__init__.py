"""From a `Pipeline` to Triton models, as an ensemble or fused."""
