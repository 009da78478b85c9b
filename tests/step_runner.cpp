// Runs the kernels of another architecture for emulator.py, which writes what is read here.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "common/kernel.h"

namespace {

void read_bytes(void* to, size_t count) {
  if (fread(to, 1, count, stdin) != count) exit(0);
}

int64_t integer() {
  int64_t value;
  read_bytes(&value, sizeof value);
  return value;
}

template <class List>
List list() {
  List items(integer(), 0);
  read_bytes(items.data(), items.size() * sizeof items[0]);
  return items;
}

miconv::Step step() {
  const auto path = list<std::string>(), name = list<std::string>();
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  miconv::Kernels kernels;
  reinterpret_cast<void (*)(miconv::Kernels&)>(dlsym(library, "miconv_kernels"))(kernels);
  miconv::Arguments::Values values;
  for (int64_t count = integer(); count--;) {
    const auto key = list<std::string>();
    values[key] = list<std::vector<int64_t>>();
  }
  return kernels.at(name)(miconv::Arguments(values));
}

}  // namespace

int main() {
  for (;;) {
    std::vector<miconv::Step> steps(integer());
    for (miconv::Step& each : steps) each = step();
    miconv::Call call{};
    call.run_parallel = [](int64_t count, int64_t, void (*body)(int64_t, int64_t, void*), void* context) {
      body(0, count, context);
    };
    read_bytes(call.scalars, integer() * sizeof(double));
    std::vector<std::vector<char>> buffers(integer());
    for (std::vector<char>& buffer : buffers) {
      const int64_t slot = integer(), offset = integer();
      buffer = list<std::vector<char>>();
      call.buffers[slot] = buffer.data() + offset;
    }
    for (const miconv::Step& each : steps) each(call);
    for (const std::vector<char>& buffer : buffers) fwrite(buffer.data(), 1, buffer.size(), stdout);
    fflush(stdout);
  }
}
