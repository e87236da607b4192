// Decodes every pair of a job, for Placement::EVERY_BOX. A block takes a tile of one job, and a thread one box.

#include "decode.cuh"

extern "C" __global__ void __launch_bounds__(DECODE_THREADS) decode_every_box(const Work work) {
  const JobRecord& job = shared_job(work.jobs + blockIdx.x);
  const ColumnRecord &boxes = job.pack.columns[0], &counts = job.pack.columns[1];
  const ViewRecord& labels = job.suppress.labels;
  const int rows = job.level.rows, slots = max(job.level.classes, 1);  // a row without classes still counts
  const i64 total = i64(job.images) * rows * slots;
  for (i64 index = i64(blockIdx.y) * DECODE_THREADS + thread_index(); index < total;
       index += gridDim.y * DECODE_THREADS) {
    const RowRange range{&job, int(index / slots / rows), 0, rows, 0};
    const Pair pair{int(index / slots % rows), int(index % slots)};
    int entry = range.image;
    if (labels.address) {
      entry = int(min(max(read_integer(labels, offset_of(labels, range.image, pair.row)), 0ll), counts.width - 1ll));
    }
    if (pair.class_index == 0) add_one(counts, entry);
    if (job.level.classes == 0) continue;
    const Decoded box = decode<true>(job, range, pair, image_info(job.decode, entry));
#pragma unroll
    for (int item = 0; item < 5; ++item) {
      if (item < boxes.width) write_float(boxes, index * boxes.width + item, box.output[item]);
    }
  }
}
