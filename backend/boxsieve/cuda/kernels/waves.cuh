// How the wide route divides a group's ranks into waves, and a wave's mask into squares.
#pragma once

#include "greedy.cuh"

// Not positive if the group has no such ranks, or has reached its limit.
DEVICE int ranks_in_wave(const Group& group, int first_rank) {
  return group.progress.admitted < group.limit ? min(ranks_of(group) - first_rank, WAVE) : 0;
}

// A square holds, for each box of `strip`, the boxes of `other_strip` that would suppress it.
DEVICE int square_index(int strip, int other_strip) { return strip * (strip + 1) / 2 + other_strip; }

// Exact, since the root is correctly rounded and a wave has few squares.
DEVICE int strip_of_square(int square) { return (int(sqrtf(float(8 * square + 1))) - 1) / 2; }
