// Hashes and random bytes, from libsodium.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

namespace tilewire {

using Digest = std::array<unsigned char, 16>;

Digest digest(std::span<const std::byte> bytes);
inline Digest digest(std::string_view text) { return digest(std::as_bytes(std::span(text))); }

// One for each `text`, from which `base` cannot be told.
Digest derive(const Digest& base, std::string_view text);

Digest random_digest();

}  // namespace tilewire
