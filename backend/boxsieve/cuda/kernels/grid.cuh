// The wide route's spatial hash of the boxes that suppress those of later waves.
//
// A tier is a grid whose cells are twice as large as those of the tier below. A box is filed in the first tier whose
// cells are larger than its reach, under the cell of that reach's first corner. Cells hash to linked lists, and both
// the lists' heads and their links lie in the group's `ranked` array, so the hash needs no memory of its own.
#pragma once

#include "greedy.cuh"
#include "reach.cuh"

constexpr int FIRST_CELL_EXPONENT = -24;
constexpr int CATCH_ALL_TIER = 63;  // one cell, for reaches that fit no other
constexpr int LOOKUP_STEPS = 512;   // cells and boxes that one thread visits at most
constexpr int NO_RANK = -1;

enum class Lookup { CLEAR, SUPPRESSED, TOO_LONG };

// The cells from `x1`, `y1` to `x2`, `y2`, inclusive.
struct Cells {
  int x1, y1, x2, y2;
};

// Never falls as `size` rises.
DEVICE int tier_for(float size) {
  const int exponent = int(__float_as_uint(size * 1.01f) >> 23 & 0xff) - 127;
  return min(max(exponent + 1 - FIRST_CELL_EXPONENT, 0), CATCH_ALL_TIER - 1);
}

// Never falls as `place` rises, which is all that a right answer needs.
DEVICE int cell_at(float place, int tier) {
  const float cell = floorf(place * __uint_as_float(u32(127 - FIRST_CELL_EXPONENT - tier) << 23));
  return tier == CATCH_ALL_TIER ? 0 : int(cell > -1e9f ? minimum(cell, 1e9f) : -1e9f);
}

DEVICE Cells cells_under(Rectangle reach, int tier) {
  return {cell_at(reach.x1, tier), cell_at(reach.y1, tier), cell_at(reach.x2, tier), cell_at(reach.y2, tier)};
}

DEVICE bool is_bounded(Rectangle reach) { return is_finite(reach.x2 - reach.x1) && is_finite(reach.y2 - reach.y1); }

// The longer side of a bounded reach. Under IoU it is taken from the box, so that rounding cannot change the ratio of
// two sizes.
DEVICE float reach_size(const JobRecord& job, const Box& box) {
  const Rectangle given = corners_of(box), reach = box.reach;
  if (job.suppress.metric != Metric::IOU) return maximum(reach.x2 - reach.x1, reach.y2 - reach.y1);
  const float side = maximum(given.x2 - given.x1, given.y2 - given.y1) + job.decode.pixel;
  return side * (1.0f - 2.0f * reach_inset(job.suppress));
}

DEVICE int& list_head(const Group& group, int tier, int x, int y, i64 label) {
  const u32 mixed = u32(x) * 0x9e3779b1u + u32(y) * 0x85ebca77u + u32(tier) * 0xc2b2ae3du + u32(label) * 0x27d4eb2fu;
  return group.ranked[(mixed ^ mixed >> 15) * 0x2c1b3c6du * u64(ranks_of(group)) >> 32].list_head;
}

// Only later launches may look the box up. Its place in its list depends on the order of threads, but no result does.
DEVICE void file_box(Group& group, const JobRecord& job, int rank) {
  const Box box = group.ranked[rank].box;
  if (is_nan(box.reach.x1)) return;
  int tier = is_bounded(box.reach) ? tier_for(reach_size(job, box)) : CATCH_ALL_TIER;
  Cells cells = cells_under(box.reach, tier);
  if (cells.x2 - cells.x1 > 1 || cells.y2 - cells.y1 > 1) tier = CATCH_ALL_TIER, cells = {};
  group.ranked[rank].next_in_list = atomicExch(&list_head(group, tier, cells.x1, cells.y1, box.label), rank);
  atomicOr(&group.tiers, 1ull << tier);
}

// A bit for each tier that may hold a suppressor. An IoU above t needs each box's sides within 1 / t of the other's.
DEVICE u64 tiers_to_search(const JobRecord& job, const Box& box) {
  if (job.suppress.metric != Metric::IOU || !is_bounded(box.reach)) return ~0ull;
  const float size = reach_size(job, box), ratio = job.suppress.skip_bound * 0.99f;
  return ((2ull << tier_for(size / ratio)) - (1ull << tier_for(size * ratio))) | 1ull << CATCH_ALL_TIER;
}

template <bool GENERAL>
DEVICE Lookup look_up(const Group& group, const JobRecord& job, OverlapRule<GENERAL> overlap, const Box& box) {
  if (is_nan(box.reach.x1)) return Lookup::CLEAR;
  int steps = LOOKUP_STEPS;
  for (u64 tiers = group.tiers & tiers_to_search(job, box); tiers; tiers &= tiers - 1) {
    const int tier = __ffsll(tiers) - 1, before = tier != CATCH_ALL_TIER;  // a reach may start one cell earlier
    const Cells cells = cells_under(box.reach, tier);
    if (i64(cells.x2 - cells.x1 + 2) * (cells.y2 - cells.y1 + 2) > steps) return Lookup::TOO_LONG;
    for (int y = cells.y1 - before; y <= cells.y2; ++y) {
      for (int x = cells.x1 - before; x <= cells.x2; ++x, --steps) {
        for (int rank = list_head(group, tier, x, y, box.label); rank != NO_RANK;) {
          if (--steps < 0) return Lookup::TOO_LONG;
          const Ranked& other = group.ranked[rank];
          if (intersect(box.reach, other.box.reach) && overlap.suppresses(other.box, box)) return Lookup::SUPPRESSED;
          rank = other.next_in_list;
        }
      }
    }
  }
  return Lookup::CLEAR;
}
