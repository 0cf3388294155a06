#pragma once

#include <tilewire.hpp>

namespace tilewire::harness {

inline tw_machine_info machine() {
  auto info = sized<tw_machine_info>();
  throw_if_failed(tw_describe_machine(&info));
  return info;
}

}  // namespace tilewire::harness
