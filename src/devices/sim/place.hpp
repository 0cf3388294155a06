#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

#include "tilewire/kernels/core.hpp"

namespace tilewire::sim {

using kernels::Place;

// "file:line", with no directory: that differs between the library's build and its user's.
inline std::string name_of(Place place) {
  const std::string_view path = place.file == nullptr ? "?" : place.file;
  return fmt::format("{}:{}", path.substr(path.rfind('/') + 1), place.line);
}

}  // namespace tilewire::sim
