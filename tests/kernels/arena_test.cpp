#include "transports/shm/arena.hpp"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <random>
#include <vector>

#include "base/error.hpp"

namespace tilewire::shm {
namespace {

constexpr size_t kArenaBytes = 32 * kChunkBytes;
constexpr size_t kHeadBytes = 4096;

class ArenaTest : public testing::Test {
 protected:
  void make(size_t cache_limit) {
    Fd segment = create_segment(kArenaBytes);
    file = segment.get();
    Mapping mapping = std::move(map_segments(std::array{file}, kArenaBytes)[0]);
    arena = std::make_shared<Arena>(std::move(segment), std::move(mapping), kHeadBytes, cache_limit,
                                    Log(LogLevel::kOff, 0));
  }

  // By the kernel's count.
  [[nodiscard]] size_t backed_bytes() const {
    struct stat status{};
    fstat(file, &status);
    return status.st_blocks * 512;
  }

  int file = -1;
  std::shared_ptr<Arena> arena;
};

TEST_F(ArenaTest, KeepsBlocksApartAndAccountsForEveryPage) {
  make(4 * kChunkBytes);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): tests repeat
  std::vector<Block> blocks;
  for (int step = 0; step < 3000; ++step) {
    if (random() % 40 < blocks.size()) {
      blocks.erase(blocks.begin() + static_cast<ptrdiff_t>(random() % blocks.size()));
    } else {
      Block block = random() % 4 == 0 ? arena->allocate_largest()
                                      : arena->allocate(random() % (2U << (random() % 22)));
      if (random() % 2 == 0) block.shrink(random() % (block.bytes() + 1));
      for (const Block& other : blocks) {
        ASSERT_TRUE(block.offset() + block.bytes() <= other.offset() ||
                    other.offset() + other.bytes() <= block.offset());
      }
      block.data()[0] = block.data()[block.bytes() - 1] =
          static_cast<char>((block.offset() >> 7) | 1);
      blocks.push_back(block);
    }
    if (step % 100 == 0) arena->trim();
    size_t used = 0;
    for (const Block& block : blocks) {
      ASSERT_EQ(block.data()[0], static_cast<char>((block.offset() >> 7) | 1));
      ASSERT_EQ(block.data()[block.bytes() - 1], block.data()[0]);
      used += block.bytes();
    }
    ASSERT_EQ(arena->usage().used_bytes, used);
    ASSERT_EQ(kHeadBytes + used + arena->usage().cached_bytes, backed_bytes());
  }
  blocks.clear();
  arena->trim();
  EXPECT_EQ(backed_bytes(), kChunkBytes);
}

TEST_F(ArenaTest, GivesAllItsRoomAfterFragmentation) {
  make(kArenaBytes);
  {
    std::vector<Block> blocks(40);
    for (Block& block : blocks) block = arena->allocate(kChunkBytes / 2);
    const Block last = blocks.back();
    blocks.clear();
    arena->trim();
    EXPECT_THROW(arena->allocate(kArenaBytes - kChunkBytes), Failure);
  }
  EXPECT_EQ(arena->allocate(kArenaBytes - kHeadBytes).offset(), kHeadBytes);
}

TEST_F(ArenaTest, LivesAsLongAsItsLastBlock) {
  make(0);
  Block block = arena->allocate(10);
  const std::weak_ptr<Arena> watched = std::exchange(arena, nullptr);
  EXPECT_FALSE(watched.expired());
  block = {};
  EXPECT_TRUE(watched.expired());
}

}  // namespace
}  // namespace tilewire::shm
