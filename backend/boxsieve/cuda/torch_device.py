"""A GPU through torch's tensors, caching allocator and current stream. CuPy only launches the kernels."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch

from boxsieve.core.engine import Array, ArrayKey
from boxsieve.core.operand import DType
from boxsieve.cuda.device import Launch, Strided
from boxsieve.cuda.gpu import open_gpu

_TYPES = [getattr(torch, dtype.name.lower()) for dtype in DType]


class TorchDevice:
    def __init__(self, index: int) -> None:
        self.index = index
        self._gpu = open_gpu(index)
        self._device = torch.device("cuda", index)

    def owns(self, array: Array) -> bool:
        return isinstance(array, torch.Tensor) and array.device == self._device

    def inspect(self, array: Array) -> tuple[ArrayKey, int]:
        address = array.data_ptr()
        return (array.shape, array.stride(), array.dtype, address % array.element_size()), address

    def strided(self, array: Array) -> Strided:
        item_size = array.element_size()
        strides = tuple(stride * item_size for stride in array.stride())
        dtype = str(array.dtype).removeprefix("torch.")
        return Strided(array.data_ptr(), tuple(array.shape), strides, dtype, item_size, array)

    def stream(self) -> int:
        return torch.cuda.current_stream(self._device).cuda_stream

    def selected(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.index)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Array, int]:
        return self._new(shape, _TYPES[dtype])

    def allocate(self, size: int) -> tuple[object, int]:
        return self._new((size,), torch.uint8)

    def upload(self, data: np.ndarray) -> tuple[object, int]:
        self._gpu.expect_no_capture(self.stream())
        staged = torch.empty(data.shape, dtype=torch.uint8, device="cpu", pin_memory=True)
        staged.numpy()[:] = data
        tensor, address = self._new(data.shape, torch.uint8)
        return tensor.copy_(staged, non_blocking=True), address

    def store(self, data: np.ndarray) -> tuple[object, int]:
        return self._gpu.store(data, self.stream())

    def download(self, address: int, size: int) -> np.ndarray:
        return self._gpu.download(address, size, self.stream())

    def launch(self, launches: Sequence[Launch], scratch: object = None, constants: object = None) -> None:
        # What torch allocates during a capture comes from the graph's own pool, so the scratch needs no holding.
        self._gpu.launch(launches, self.stream(), constants)

    def synchronize(self) -> None:
        self._gpu.synchronize(self.stream())

    def _new(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Array, int]:
        try:
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
        except torch.cuda.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error
        return tensor, tensor.data_ptr()
