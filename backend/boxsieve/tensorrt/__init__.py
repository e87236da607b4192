"""TensorRT plans and plugins. Importing this package does not load TensorRT."""
