"""Steps take batches of arrays and return arrays. They know nothing of Triton."""
