from boxsieve.steps.tensors import FP16, FP32, INT32, SERVED, Keywords, Served, inputs_of
from boxsieve.steps.tensors import TensorSpec as Tensor

__all__ = ["FP16", "FP32", "INT32", "SERVED", "Keywords", "Served", "Tensor", "inputs_of"]
