#include "comm/gpu_joiner.hpp"

#include <fcntl.h>

#include <algorithm>
#include <utility>

#include "tilewire/kernels/control.hpp"
#include "transports/shm/segment.hpp"

namespace tilewire {
namespace {

// A rank's arena is taken at once, so by default it leaves most of the GPU to the model.
constexpr size_t kDefaultShare = 16;

const Digest& process_token() {
  static const Digest kToken = random_digest();  // No fork inherits it and can use a GPU.
  return kToken;
}

}  // namespace

GpuJoiner::GpuJoiner(Settings& settings, int rank, int size) : rank_(rank) {
  if (std::cmp_greater(size, cuda::kMostRanks)) {
    fail(TW_UNSUPPORTED, "{} ranks are to use GPUs, but the limit is {}", size, cuda::kMostRanks);
  }
  cuda::Driver& driver = cuda::Driver::get();
  const int count = driver.count();
  const int index = settings.gpu.value_or(driver.current().value_or(rank % count));
  if (index >= count)
    reject("the device is cuda:{}, but the GPUs run from 0 to {}", index, count - 1);
  Captures::sweep();  // Graphs may have kept closed communicators' arenas.
  card_ = driver.open(index);
  settings.gpu = index;
  const cuda::Card::Facts& facts = card_->facts();
  const size_t bytes = std::min<uint64_t>(
      settings.memory_limit.value_or(facts.memory_bytes / kDefaultShare), facts.memory_bytes);
  profile_ = {facts.uuid, process_token(), bytes / shm::kChunkBytes * shm::kChunkBytes};
}

Letter GpuJoiner::share(std::vector<Profile> profiles) {
  profiles_ = std::move(profiles);
  arena_bytes_ = std::ranges::min(profiles_, {}, &Profile::arena_bytes).arena_bytes;
  if (const size_t head = kernels::control::bytes(profiles_.size()); arena_bytes_ <= head) {
    fail(
        TW_OUT_OF_MEMORY,
        "needs {} MiB of the GPU to start, but some rank allows {} MiB (see TILEWIRE_MEMORY_LIMIT)",
        kernels::round_up(head + 1, shm::kChunkBytes) >> 20, arena_bytes_ >> 20);
  }
  card_->create_arena(arena_bytes_);
  Letter letter;
  letter.descriptors.push_back(Fd::open("share the GPU's memory", [this] {
    const int descriptor = card_->export_arena();
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    return descriptor;
  }));
  return letter;
}

std::unique_ptr<Gpu> GpuJoiner::assemble(Settings& settings, std::span<const Letter> letters) {
  std::vector<cuda::Card::Peer> peers;
  std::vector<int> siblings;
  uint32_t neighbours = 0;  // on this GPU, this rank included
  for (int rank = 0; const Profile& profile : profiles_) {
    peers.push_back({letters[rank].descriptors.at(0).get(), profile.uuid});
    if (profile.uuid == profile_.uuid) {
      ++neighbours;
      if (rank != rank_ && profile.process == profile_.process) siblings.push_back(rank);
    }
    ++rank;
  }
  // The kernels of ranks that share a GPU wait for each other, so all must fit on it together.
  constexpr size_t kMostResidentKernels = 32;
  const uint32_t share = card_->facts().sms / std::max(neighbours, 1U);
  if (share == 0 || siblings.size() >= kMostResidentKernels) {
    fail(TW_UNSUPPORTED, "{} ranks share GPU {}, which cannot run their kernels all at once",
         neighbours, card_->facts().index);
  }
  settings.shares_gpu |= !siblings.empty();
  settings.max_sms = std::min(share, settings.max_sms.value_or(share));
  return std::make_unique<Gpu>(Gpu::Parts{
      std::move(card_), std::move(peers), static_cast<uint32_t>(rank_), arena_bytes_,
      *settings.max_sms, std::move(siblings), settings.counter_start, Log(settings.log, rank_)});
}

}  // namespace tilewire
