// Runs every kernel on extreme locations, in buffers of exactly the right size, under the
// sanitizers. Prints how many problems it ran.
#include <cstdio>
#include <iterator>

#include "machine.cuh"

using namespace deform_attn;

constexpr float kExtreme[] = {NAN, INFINITY, -INFINITY, 3e38f, -3e38f, 3e9f, -3e9f,
                              0,   1,        0.5f,      -0.01f, 1.01f, 0.99f};
constexpr int kCount = std::size(kExtreme);
constexpr Level kLevels[] = {{3, 5, 0}, {2, 1, 15}, {1, 1, 17}};

template <class T>
bool run(Dtype dtype, int channels, int levels, int points, int offset = 0) {
  constexpr int batch = 2, heads = 3, queries = 29;
  const Level& last = kLevels[levels - 1];
  const int cells = last.start + last.height * last.width, rows = batch * queries * heads;

  std::vector<T> value(batch * cells * heads * channels, T(1.0f)), output(rows * channels);
  std::vector<float> weights(rows * levels * points, 1), locations(offset);
  locations.reserve(offset + 2 * weights.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    locations.insert(locations.end(), {kExtreme[i % kCount], kExtreme[i / kCount % kCount]});
  }
  std::vector<float> grad_value(value.size()), grad_locations(locations), grad_weights(weights);
  std::vector<int> lists(batch * cells * heads);
  std::vector<Entry> entries(weights.size());

  const Problem p{value.data(), locations.data() + offset, weights.data(), output.data(),
                  output.data(), grad_value.data(), grad_locations.data(), grad_weights.data(),
                  lists.data(), entries.data(), dtype, batch, cells, heads, channels, queries,
                  levels, points, {kLevels[0], kLevels[1], kLevels[2]}};
  return !forward<Host<4>>(p, nullptr) && !backward<Host<4>>(p, nullptr);
}

int main() {
  int problems = 0;
  for (int channels : {5, 24, 32, 37, 64}) {
    for (int levels : {1, 3}) {
      for (int points : {3, 4}) {
        problems += run<float>(kFloat32, channels, levels, points);
        problems += run<float>(kFloat32, channels, levels, points, /*offset=*/1);
        problems += run<__half>(kFloat16, channels, levels, points);
        problems += run<__nv_bfloat16>(kBFloat16, channels, levels, points);
      }
    }
  }
  std::printf("%d\n", problems);
}
