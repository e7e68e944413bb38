// The backward pass, which works cell by cell instead of query by query.
//
// Many samples fall between the same four cells. `Link` builds a linked list of them at the top
// left cell, and `Backward` traverses each list. So the four are read and updated once per list.
#pragma once

#include "threads.cuh"

namespace deform_attn {

// A thread for each sample.
template <class Machine>
struct Link {
  static PER_THREAD int64_t threads(const Problem& p) {
    return int64_t(p.batch) * p.queries * p.heads * p.levels * p.points;
  }

  static PER_THREAD void run(const Problem& p, int64_t thread) {
    if (thread >= threads(p)) return;
    const unsigned sample = thread, group = sample / p.points, row = group / p.levels;
    const Level& level = p.level[group % p.levels];
    const float x = to_cells(p.locations[2 * thread], level.width);
    const float y = to_cells(p.locations[2 * thread + 1], level.height);
    if (!(x >= -1 && x < level.width && y >= -1 && y < level.height)) {  // also if one is NaN
      p.grad_locations[2 * thread] = p.grad_locations[2 * thread + 1] = p.grad_weights[thread] = 0;
      return;
    }
    const int left = fmaxf(x, 0), top = fmaxf(y, 0);
    const unsigned image = row / (p.queries * p.heads), head = row % p.heads;
    const int cell = image * p.cells + level.start + top * level.width + left;
    const int next = Machine::atomic_exchange(p.lists + cell * p.heads + head, sample + 1);
    p.entries[sample] = {x - left, y - top, p.weights[sample], next};
  }
};

// The bilinear weights of a sample for its list's cell and for the next one, along one axis. Its
// distance from the first cell's centre is negative only at the level's edge.
struct AxisWeights {
  float weight[2];
  float slope[2];  // d weight / d distance

  PER_THREAD explicit AxisWeights(float distance)
      : weight{1 - fabsf(distance), fmaxf(distance, 0)},
        slope{distance < 0 ? 1.0f : -1.0f, distance < 0 ? 0.0f : 1.0f} {}
};

template <class Machine, class T, class S>
struct Backward {
  static constexpr int V = S::kVector;
  static constexpr int A = V < Machine::kAtomicWidth ? 1 : Machine::kAtomicWidth;
  using Square = Pack<float, V>[4];  // a lane's channels of four cells, in row-major order

  static PER_THREAD unsigned rows(const Problem& p) { return p.batch * p.cells * p.heads; }

  static int64_t threads(const Problem& p) { return int64_t(rows(p)) * S(p).lanes(); }

  static PER_THREAD void run(const Problem& p, int64_t thread) {
    const S shape(p);
    const unsigned row_index = thread >> shape.lane_bits, lane = thread & (shape.lanes() - 1);
    if (row_index >= rows(p)) return;
    // The coarsest level comes last in memory and has the longest lists, so it starts first.
    const unsigned row = rows(p) - 1 - row_index;
    const int list = p.lists[row];
    if (!list) return;

    const int cell = row / p.heads % p.cells;
    int l = 0;
    while (l + 1 < shape.levels && cell >= p.level[l + 1].start) ++l;
    const Level& level = p.level[l];
    const unsigned top = unsigned(cell - level.start) / level.width;
    const bool has_right = cell - level.start - top * level.width + 1 < level.width;
    const bool has_below = top + 1 < level.height;
    const int column_stride = p.heads * shape.channels;
    const int row_stride = level.width * column_stride;
    const int offset[4] = {0, column_stride, row_stride, row_stride + column_stride};

    for (int first = 0; first < shape.channels; first += shape.lanes() * V) {
      const int channel = first + lane * V;
      const int64_t start = int64_t(row) * shape.channels + channel;
      const bool active = channel < shape.channels;  // an idle lane still takes part in shuffles
      const bool inside[4] = {active, active && has_right, active && has_below,
                              active && has_right && has_below};
      Square values{}, sums{};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (inside[k]) values[k] = load<V>(static_cast<const T*>(p.value) + start + offset[k]);
      }
      for (int next = list; next;) {
        const unsigned sample = next - 1;
        const Entry entry = p.entries[sample];
        const int64_t output_row = sample / (shape.levels * shape.points);
        const T* from =
            static_cast<const T*>(p.grad_output) + output_row * shape.channels + channel;
        auto grads = add_sample(entry, active ? load<V>(from) : Pack<float, V>{}, values, sums);
        sum_over_lanes(grads, shape.lanes());
        if (lane == shape.lanes() - 1) {
          write(p.grad_locations + 2 * sample, grads.at[0] * entry.weight * level.width, first);
          write(p.grad_locations + 2 * sample + 1, grads.at[1] * entry.weight * level.height, first);
          write(p.grad_weights + sample, grads.at[2], first);
        }
        next = entry.next;
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (inside[k]) add_atomically(p.grad_value + start + offset[k], sums[k]);
      }
    }
  }

  // Adds to `sums`, and returns this lane's terms of the gradients of x, y and the weight.
  static PER_THREAD Pack<float, 4> add_sample(const Entry& entry, const Pack<float, V>& grad,
                                              const Square& values, Square& sums) {
    const AxisWeights x(entry.x), y(entry.y);
    Pack<float, 4> grads{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float dot[2] = {};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float coefficient = entry.weight * y.weight[i] * x.weight[j];
#pragma unroll
        for (int c = 0; c < V; ++c) {
          dot[j] += grad.at[c] * values[2 * i + j].at[c];
          sums[2 * i + j].at[c] += coefficient * grad.at[c];
        }
      }
      const float interpolated = dot[0] * x.weight[0] + dot[1] * x.weight[1];
      grads.at[0] += y.weight[i] * (dot[0] * x.slope[0] + dot[1] * x.slope[1]);
      grads.at[1] += y.slope[i] * interpolated;
      grads.at[2] += y.weight[i] * interpolated;
    }
    return grads;
  }

  // Only the row's last lane gets the complete sums.
  static PER_THREAD void sum_over_lanes(Pack<float, 4>& grads, int lanes) {
    for (int delta = 1; delta < lanes; delta *= 2) {
#pragma unroll
      for (int i = 0; i < 3; ++i) grads.at[i] += Machine::shuffle_up(grads.at[i], delta, lanes);
    }
  }

  static PER_THREAD void write(float* to, float x, int first_channel) {
    *to = first_channel ? *to + x : x;
  }

  static PER_THREAD void add_atomically(float* to, const Pack<float, V>& sum) {
#pragma unroll
    for (int first = 0; first < V; first += A) {
      Pack<float, A> chunk;
#pragma unroll
      for (int c = 0; c < A; ++c) chunk.at[c] = sum.at[first + c];
      Machine::atomic_add(to + first, chunk);
    }
  }
};

}  // namespace deform_attn
