// The kernels on a GPU, behind a C interface. Nothing here needs torch, so one build serves every
// version of it. Each function returns null, or the message of a CUDA error.
#include <cuda_runtime.h>

#include "dispatch.cuh"

#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
#define VECTOR_ATOMICS 1
#else
#define VECTOR_ATOMICS 0
#endif

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C"
#endif

namespace deform_attn {

template <class Pass>
__global__ void __launch_bounds__(kBlock) kernel(const Problem p) {
  Pass::run(p, int64_t(blockIdx.x) * kBlock + threadIdx.x);
}

inline const char* message(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

struct Gpu {
  static constexpr int kAtomicWidth = VECTOR_ATOMICS ? 4 : 1;

  static __device__ void atomic_add(float* to, Pack<float, 1> x) { atomicAdd(to, x.at[0]); }

#if VECTOR_ATOMICS
  static __device__ void atomic_add(float* to, Pack<float, 4> x) {
    atomicAdd(reinterpret_cast<float4*>(to), make_float4(x.at[0], x.at[1], x.at[2], x.at[3]));
  }
#endif

  static __device__ int atomic_exchange(int* at, int x) { return atomicExch(at, x); }

  static __device__ float shuffle_up(float x, int delta, int lanes) {
    const unsigned row = (~0u >> (kWarp - lanes)) << (threadIdx.x % kWarp & -lanes);
    return __shfl_up_sync(row, x, delta, lanes);
  }

  template <class Pass>
  static const char* launch(Problem p, unsigned blocks, void* stream) {
    void* arguments[] = {&p};
    return message(
        cudaLaunchKernel(kernel<Pass>, blocks, kBlock, arguments, 0, cudaStream_t(stream)));
  }
};

}  // namespace deform_attn

using namespace deform_attn;

// Whether this build can run on the current device, with this driver.
EXPORT const char* deform_attn_probe() {
  cudaFuncAttributes attributes;
  return message(cudaFuncGetAttributes(&attributes, kernel<Forward<Gpu, float, Shape<1>>>));
}

EXPORT const char* deform_attn_forward(const Problem* p, void* stream) {
  return forward<Gpu>(*p, stream);
}

EXPORT const char* deform_attn_backward(const Problem* p, void* stream) {
  return backward<Gpu>(*p, stream);
}
