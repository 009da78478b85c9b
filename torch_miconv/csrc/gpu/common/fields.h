// Filling a job's plain fields from a step's arguments.
#pragma once

#include "common/kernel.h"
#include "gpu/common/divisor.h"

namespace miconv {

// Takes `field` as integers of type I, and fills the first of them. Returns how many bytes that was.
template <class I = int, class Field>
size_t read_into(const Arguments& arguments, const std::string& name, Field& field) {
  const std::vector<I> values(arguments.list(name).begin(), arguments.list(name).end());
  if (values.size() * sizeof(I) > sizeof field) throw std::logic_error("kernel argument too long: " + name);
  std::memcpy(&field, values.data(), values.size() * sizeof(I));
  return values.size() * sizeof(I);
}

inline void read_divisors(const Arguments& arguments, const std::string& name, Divisor* first) {
  for (const int64_t value : arguments.list(name)) *first++ = Divisor(value);
}

}  // namespace miconv

// Fills a member of `layout` from the entry of `arguments` that has its name.
#define MICONV_READ(name) read_into(arguments, #name, layout.name)
