// A GPU emulator, which runs a kernel's threads sequentially.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "dispatch.cuh"

namespace deform_attn {

inline const char* last_launch = "";

template <int AtomicWidth>
struct Host {
  static constexpr int kAtomicWidth = AtomicWidth;

  template <int N>
  static void atomic_add(float* to, Pack<float, N> x) {
    auto& target = *reinterpret_cast<Pack<float, N>*>(to);  // as strict on alignment as a GPU
    for (int i = 0; i < N; ++i) target.at[i] += x.at[i];
  }

  static int atomic_exchange(int* at, int x) { return std::exchange(*at, x); }

  // A lane reads only from lower ones, which have already run, so this is exact.
  static float shuffle_up(float x, int delta, int lanes) {
    row_lanes = lanes;
    sent[lane].push_back(x);
    return lane % lanes < delta ? x : sent[lane - delta].at(sent[lane].size() - 1);
  }

  template <class Pass>
  static const char* launch(const Problem& p, unsigned blocks, void*) {
    last_launch = __PRETTY_FUNCTION__;
    for (int64_t thread = 0; thread < int64_t(blocks) * kBlock; ++thread) {
      lane = thread % kWarp;
      sent[lane].clear();
      Pass::run(p, thread);
      if (sent[lane].size() != sent[lane & -row_lanes].size()) return "a lane missed a shuffle";
    }
    return nullptr;
  }

  static inline int lane, row_lanes = 1;
  static inline std::array<std::vector<float>, kWarp> sent;
};

}  // namespace deform_attn
