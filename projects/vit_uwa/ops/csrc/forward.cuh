// The forward pass, in which each row of the output gathers its samples.
#pragma once

#include "threads.cuh"

namespace deform_attn {

// The (x, y) of G points. The scalar kernels take tensors that are not aligned even for a pair.
template <int V, int G>
PER_THREAD Pack<float, 2 * G> load_points(const float* from) {
  if constexpr (V == 1) {
    static_assert(G == 1);
    return {{from[0], from[1]}};
  } else {
    return load<2 * G>(from);
  }
}

// The two cells around a location along one axis. A cell outside the level has weight zero and is
// replaced by the nearest inside, so that loads need no branch and stay in bounds.
struct Span {
  int cell[2];
  float weight[2];

  PER_THREAD Span(float location, int size) {
    // fmaxf also maps NaN to -2, where both cells are outside.
    const float position = fminf(fmaxf(to_cells(location, size), -2.0f), size);
    const float lower = floorf(position), fraction = position - lower;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = int(lower) + i;
      cell[i] = index < 0 ? 0 : index < size ? index : size - 1;
      weight[i] = cell[i] == index ? (i ? fraction : 1 - fraction) : 0;
    }
  }
};

template <class Machine, class T, class S>
struct Forward {
  static constexpr int V = S::kVector, G = S::kPointsAtOnce;

  static PER_THREAD unsigned rows(const Problem& p) { return p.batch * p.queries * p.heads; }

  static int64_t threads(const Problem& p) { return int64_t(rows(p)) * S(p).lanes(); }

  static PER_THREAD void run(const Problem& p, int64_t thread) {
    const S shape(p);
    const unsigned row_index = thread >> shape.lane_bits, lane = thread & (shape.lanes() - 1);
    if (row_index >= rows(p)) return;
    // A block takes neighbouring queries of one head, which read many of the same cells.
    const unsigned query = row_index % p.queries, plane = row_index / p.queries;
    const unsigned head = plane % p.heads, image = plane / p.heads;
    const int64_t row = (image * p.queries + query) * p.heads + head;
    const T* value = static_cast<const T*>(p.value) +
                     (int64_t(image) * p.cells * p.heads + head) * shape.channels;

    for (int first = 0; first < shape.channels; first += shape.lanes() * V) {
      const int channel = first + lane * V;
      if (channel >= shape.channels) return;
      Pack<float, V> sum{};
      for (int l = 0; l < shape.levels; ++l) {
        for (int point = 0; point < shape.points; point += G) {
          const int64_t sample = (row * shape.levels + l) * shape.points + point;
          const auto xy = load_points<V, G>(p.locations + 2 * sample);
          const auto weight = load<G>(p.weights + sample);
#pragma unroll
          for (int g = 0; g < G; ++g) {
            gather(value + channel, p.heads * shape.channels, p.level[l], xy.at + 2 * g,
                   weight.at[g], sum);
          }
        }
      }
      store(static_cast<T*>(p.output) + row * shape.channels + channel, sum);
    }
  }

  static PER_THREAD void gather(const T* value, int cell_stride, const Level& level,
                                const float* xy, float weight, Pack<float, V>& sum) {
    const Span x(xy[0], level.width), y(xy[1], level.height);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int i = k / 2, j = k % 2, index = level.start + y.cell[i] * level.width + x.cell[j];
      const auto cell = load<V>(value + index * cell_stride);
      const float coefficient = weight * (y.weight[i] * x.weight[j]);
#pragma unroll
      for (int c = 0; c < V; ++c) sum.at[c] += coefficient * cell.at[c];
    }
  }
};

}  // namespace deform_attn
