// Definitions for the threads of both passes.
//
// A row is one head of one query or cell. Neighbouring lanes of a warp share a row, each with a
// vector of its channels, so that their loads are coalesced. Everything that is specific to a
// GPU comes from the `Machine` parameter, which lets this same code run on the host:
//
//   kAtomicWidth                 floats in its widest atomic add
//   atomic_add(p, pack)          for packs of 1 and of kAtomicWidth
//   atomic_exchange(p, x)        stores the integer x, and returns the previous value
//   shuffle_up(x, delta, lanes)  x of the lane `delta` below; all lanes of the row must call it
//   launch<Pass>(problem, blocks, stream)
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>

#include "problem.h"

#define PER_THREAD __host__ __device__ __forceinline__

namespace deform_attn {

constexpr int kWarp = 32;
constexpr int kBlock = 128;

// N elements that move as one instruction.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <int N, class T>
PER_THREAD Pack<float, N> load(const T* from) {
  const auto stored = *reinterpret_cast<const Pack<T, N>*>(from);
  Pack<float, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.at[i] = float(stored.at[i]);
  return pack;
}

template <int N, class T>
PER_THREAD void store(T* to, const Pack<float, N>& pack) {
  Pack<T, N> stored;
#pragma unroll
  for (int i = 0; i < N; ++i) stored.at[i] = T(pack.at[i]);
  *reinterpret_cast<Pack<T, N>*>(to) = stored;
}

// A lane moves `Vector` channels at once. D, L and P are constants where given, so that loops
// unroll; zero means that they are read at run time.
template <int Vector, int D = 0, int L = 0, int P = 0>
struct Shape {
  static constexpr int kVector = Vector;
  static constexpr int kPointsAtOnce = P ? P : 1;

  int channels, levels, points;
  int lane_bits = 0;  // a row has 2^lane_bits lanes, which loop if the channels outnumber them

  PER_THREAD explicit Shape(const Problem& p)
      : channels(D ? D : p.channels), levels(L ? L : p.levels), points(P ? P : p.points) {
    while (lanes() < kWarp && lanes() * Vector < channels) ++lane_bits;
  }

  PER_THREAD int lanes() const { return 1 << lane_bits; }
};

// A location in cells, counted from the first one's centre. The product is never fused with the
// sum: at a centre, the last bit decides which slope is taken, and it should be PyTorch's.
PER_THREAD float to_cells(float location, int size) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(location, size) - 0.5f;
#else
  return location * size - 0.5f;
#endif
}

}  // namespace deform_attn
