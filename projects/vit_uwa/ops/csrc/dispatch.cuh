// Choose the kernel for a problem's dtype, shape and alignment, and size its grid.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "backward.cuh"
#include "forward.cuh"

namespace deform_attn {

inline bool is_aligned(const Problem& p) {
  for (const void* tensor : std::initializer_list<const void*>{
           p.value, p.locations, p.weights, p.output, p.grad_output, p.grad_value,
           p.grad_locations, p.grad_weights}) {
    if (reinterpret_cast<uintptr_t>(tensor) % 16) return false;
  }
  return true;
}

// This and the following functions return null, or the error message of the launch.
template <class Machine, class Pass>
const char* launch(const Problem& p, void* stream) {
  return Machine::template launch<Pass>(p, (Pass::threads(p) + kBlock - 1) / kBlock, stream);
}

// `Pass` is Forward or Backward, whose lanes take at most `MaxVector` channels.
template <class Machine, template <class, class, class> class Pass, int MaxVector>
class Dispatch {
 public:
  static const char* run(const Problem& p, void* stream) {
    switch (p.dtype) {
      case kFloat32: return by_shape<float>(p, stream);
      case kFloat16: return by_shape<__half>(p, stream);
      case kBFloat16: return by_shape<__nv_bfloat16>(p, stream);
    }
    return "unknown dtype";
  }

 private:
  template <class T>
  static const char* by_shape(const Problem& p, void* stream) {
    constexpr int V = std::min<int>(16 / sizeof(T), MaxVector);
    if (p.channels % V || !is_aligned(p)) return launch<T, Shape<1>>(p, stream);
    if (p.points == 4) {  // ViT-UWA's extractors read one level, its injectors three
      if (p.channels == 32 && p.levels == 1) return launch<T, Shape<V, 32, 1, 4>>(p, stream);
      if (p.channels == 32 && p.levels == 3) return launch<T, Shape<V, 32, 3, 4>>(p, stream);
      if (p.channels == 64 && p.levels == 1) return launch<T, Shape<V, 64, 1, 4>>(p, stream);
      if (p.channels == 64 && p.levels == 3) return launch<T, Shape<V, 64, 3, 4>>(p, stream);
    }
    return launch<T, Shape<V>>(p, stream);
  }

  template <class T, class S>
  static const char* launch(const Problem& p, void* stream) {
    return deform_attn::launch<Machine, Pass<Machine, T, S>>(p, stream);
  }
};

template <class Machine>
const char* forward(const Problem& p, void* stream) {
  return Dispatch<Machine, Forward, 8>::run(p, stream);
}

template <class Machine>
const char* backward(const Problem& p, void* stream) {
  if (const char* error = launch<Machine, Link<Machine>>(p, stream)) return error;
  return Dispatch<Machine, Backward, 4>::run(p, stream);
}

}  // namespace deform_attn
