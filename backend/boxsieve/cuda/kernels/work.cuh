// What the kernels of one call hand each other through the scratch memory. footprint.py and schedule.py size it.
#pragma once

#include "generated.cuh"

// A candidate as one number that sorts best first: its score above, and its tie-break index below.
// No two keys of an image are equal, so the order in which blocks append them never shows in a result.
using Key = u64;
constexpr Key NO_KEY = ~0ull;

struct alignas(16) Rectangle {
  float x1, y1, x2, y2;
};

// A box as suppression sees it.
struct Box {
  Rectangle reach;  // two boxes whose reaches do not intersect cannot suppress each other
  float values[6];  // x1, y1, x2, y2, area; or if rotated x, y, w, h, sin, cos
  i64 label;        // boxes with different labels never suppress each other
};

// The wide route's record of one rank.
struct Ranked {
  Box box;
  Key key;
  u64 links;                    // a bit for each strip of its wave that holds a box which would suppress it
  u32 dropped;                  // by decoding, by a box that an earlier wave kept, or by Fast NMS
  int list_head, next_in_list;  // see grid.cuh
};

// A bit for each box of a strip.
struct alignas(16) StripBits {
  u32 words[STRIP / WARP];
};

// A soft-NMS survivor.
struct Pick {
  float score;
  int row;
};

// The rows of one level of one image. This and the structs below are copied whole, so they have no padding to leave
// unwritten.
struct RowRange {
  const JobRecord* job;
  int image, first_row, rows;  // the rows that take part
  int first_tie;               // the tie-break index of its first pair
};

struct Progress {
  int kept;      // boxes that suppress later ones
  int admitted;  // those of them that the per-class limit lets through
};

struct Segment;

struct ImageState : ImageCounts {
  const Segment* segments;  // one per level
  const JobRecord* job;
  Key* keys;   // of the survivors; each group appends its own in order
  int* ranks;  // of the same, for Placement::AT_RANK
  int number;  // within its job, whose images are adjacent
  int limit;
};

// Candidates that share one score order: those of a segment, or of one of its classes.
struct Group {
  RowRange range;
  ImageState* image;
  Key* keys;
  Box* kept;
  Ranked* ranked;
  StripBits* masks;   // the lower triangle of one wave, as squares of STRIP entries
  int* class_counts;  // null unless several classes share the group and each has a limit
  Pick* picks;
  Route route;
  int class_index, top_k, kept_slots, limit;
  int candidates;     // atomic counter
  Progress progress;  // between waves
  u64 tiers;          // a bit for each tier of grid.cuh that holds a box
};

struct Segment {
  RowRange range;
  Group* groups;
  Key* keys;  // the groups' lists, `slots` apart
  int slots;
  int split;  // a group per class
};

// The argument of most kernels.
struct Work {
  ImageState* images;
  Segment* segments;
  Group* groups;
  JobRecord* jobs;
  int first_rank;  // of the wave
};

// The host sets memory aside for these without knowing their fields.
static_assert(sizeof(Key) == KEY_BYTES && sizeof(Box) == BOX_BYTES && sizeof(Pick) == PICK_BYTES,
              "see declarations.py");
static_assert(sizeof(Ranked) == RANKED_BYTES && sizeof(ImageState) == IMAGE_BYTES, "see declarations.py");
static_assert(sizeof(Group) == GROUP_BYTES && sizeof(Segment) == SEGMENT_BYTES, "see declarations.py");

// Records are read all over a kernel, so each block keeps its own in shared memory. Holds a barrier.
DEVICE const JobRecord& shared_job(const JobRecord* source) {
  __shared__ JobRecord job;
  copy_together(&job, source);
  __syncthreads();
  return job;
}
