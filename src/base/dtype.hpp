#pragma once

#include "tilewire/types.h"

namespace tilewire {

constexpr const char* dtype_name(tw_dtype dtype) {
  switch (dtype) {
    case TW_FLOAT16:
      return "float16";
    case TW_BFLOAT16:
      return "bfloat16";
    case TW_FLOAT32:
      return "float32";
    case TW_FLOAT64:
      return "float64";
    case TW_INT32:
      return "int32";
    case TW_INT64:
      return "int64";
    case TW_FLOAT8_E4M3:
      return "float8_e4m3fn";
    case TW_INT8_ROW:
      return "packed int8";
    case TW_FP8_ROW:
      return "packed fp8";
    case TW_INT8_GROUPS:
      return "packed int8 groups";
    case TW_FP8_GROUPS:
      return "packed fp8 groups";
  }
  return "unknown";
}

constexpr bool is_row_type(tw_dtype dtype) {
  return dtype == TW_FLOAT16 || dtype == TW_BFLOAT16 || dtype == TW_FLOAT32;
}

}  // namespace tilewire
