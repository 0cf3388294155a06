#include "base/hash.hpp"

#include <sodium.h>

#include "base/error.hpp"

namespace tilewire {
namespace {

void start_sodium() {
  static const bool kStarted = sodium_init() >= 0;
  if (!kStarted) fail(TW_SYSTEM_ERROR, "cannot start libsodium");
}

}  // namespace

Digest digest(std::span<const std::byte> bytes) {
  start_sodium();
  Digest result{};
  crypto_generichash(result.data(), result.size(),
                     reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), nullptr,
                     0);
  return result;
}

Digest derive(const Digest& base, std::string_view text) {
  return digest(std::string(base.begin(), base.end()).append(text));
}

Digest random_digest() {
  start_sodium();
  Digest result{};
  randombytes_buf(result.data(), result.size());
  return result;
}

}  // namespace tilewire
