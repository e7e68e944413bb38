// The C interface of deform_attn.cu, on the host.
#include "machine.cuh"

using namespace deform_attn;

extern "C" const char* deform_attn_probe() { return nullptr; }

extern "C" const char* deform_attn_forward(const Problem* p, void* stream) {
  return forward<Host<ATOMIC_WIDTH>>(*p, stream);
}

extern "C" const char* deform_attn_backward(const Problem* p, void* stream) {
  return backward<Host<ATOMIC_WIDTH>>(*p, stream);
}

extern "C" const char* deform_attn_last_launch() { return last_launch; }
