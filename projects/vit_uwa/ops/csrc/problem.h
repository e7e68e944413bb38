// One call of the operator, as Python passes it. kernels.py mirrors these structures.
#pragma once

namespace deform_attn {

constexpr int kMaxLevels = 32;

enum Dtype : int { kFloat32, kFloat16, kBFloat16 };

struct Level {
  int height, width;
  int start;  // the level's first cell in S
};

// A sample in the list of a cell.
struct alignas(16) Entry {
  float x, y;  // from the cell's centre, in cells
  float weight;
  int next;  // one more than the next sample's index, or zero at the end
};

// Tensors are contiguous and not empty; those behind a void pointer have `dtype`. S·M·D, N·S·M and
// the number of samples are below 2^30, so only offsets that count channels need 64 bits.
struct Problem {
  const void* value;        // (N, S, M, D)
  const float* locations;   // (N, Q, M, L, P, 2)
  const float* weights;     // (N, Q, M, L, P)
  void* output;             // (N, Q, M, D), forward only
  const void* grad_output;  // (N, Q, M, D), backward only, like the rest
  float* grad_value;        // zero on entry
  float* grad_locations;
  float* grad_weights;
  int* lists;      // (N, S, M), each like an entry's `next`; zero on entry
  Entry* entries;  // (N, Q, M, L, P)
  Dtype dtype;
  int batch, cells, heads, channels, queries, levels, points;
  Level level[kMaxLevels];
};

}  // namespace deform_attn
