// Copies within the GPU. Both go byte by byte, since a source may not be aligned.

#include "generated.cuh"

struct Copy {
  const char* source;
  char* target;
  i64 count;
  int item_size, axes;
  i64 shape[MAX_AXES], byte_strides[MAX_AXES];
};

// Into C order, for layouts that a view cannot express. A thread copies one element.
extern "C" __global__ void __launch_bounds__(COPY_THREADS, 1) copy_strided(const __grid_constant__ Copy copy) {
  for (i64 index = i64(blockIdx.y) * COPY_THREADS + thread_index(); index < copy.count;
       index += gridDim.y * COPY_THREADS) {
    i64 offset = 0, rest = index;
    for (int axis = copy.axes - 1; axis >= 0; --axis) {
      offset += rest % copy.shape[axis] * copy.byte_strides[axis];
      rest /= copy.shape[axis];
    }
    for (int byte = 0; byte < copy.item_size; ++byte)
      copy.target[index * copy.item_size + byte] = copy.source[offset + byte];
  }
}

struct Piece {
  const char* source;
  char* target;
  i64 size;
};

struct Gather {
  Piece pieces[GATHER_PIECES];
};

// Joins small arrays, so that one transfer takes them all to the host. A column of blocks copies one piece.
extern "C" __global__ void __launch_bounds__(COPY_THREADS, 1) gather_pieces(const __grid_constant__ Gather gather) {
  const Piece piece = gather.pieces[blockIdx.x];
  for (i64 byte = blockIdx.y * COPY_THREADS + thread_index(); byte < piece.size; byte += gridDim.y * COPY_THREADS) {
    piece.target[byte] = piece.source[byte];
  }
}
