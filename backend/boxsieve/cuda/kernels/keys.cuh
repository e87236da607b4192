// Between a key, and a candidate's score, row and class.
#pragma once

#include "work.cuh"

struct Pair {
  int row, class_index;
};

// Maps float bits to an integer that falls as the float rises, and back.
DEVICE u32 flip_order(u32 bits) { return bits >> 31 ? bits : bits ^ 0x7fffffffu; }

DEVICE Key make_key(float score, int tie) {
  const float positive_zero = score + 0.0f;  // -0 and 0 are a tie
  return Key(flip_order(__float_as_uint(positive_zero))) << 32 | u32(tie);
}

DEVICE float score_of(Key key) { return __uint_as_float(flip_order(u32(key >> 32))); }
DEVICE int tie_of(Key key) { return int(u32(key)); }

DEVICE int make_tie(const JobRecord& job, const RowRange& range, Pair pair) {
  if (job.select.ties_by_class) return range.first_tie + pair.class_index * job.level.rows + pair.row;
  return range.first_tie + pair.row * job.level.classes + pair.class_index;
}

DEVICE Pair pair_of(const JobRecord& job, const RowRange& range, Key key) {
  const bool by_class = job.select.ties_by_class;
  const u32 index = tie_of(key) - range.first_tie, inner_size = by_class ? job.level.rows : job.level.classes;
  const int outer = index / inner_size, inner = index % inner_size;
  return by_class ? Pair{inner, outer} : Pair{outer, inner};
}
