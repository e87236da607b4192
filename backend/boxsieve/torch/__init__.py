"""PyTorch custom ops and ONNX export. Importing this package registers `torch.ops.boxsieve`."""

from boxsieve.torch.export_wrapper import efficient_nms

__all__ = ["efficient_nms"]
