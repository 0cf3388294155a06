// The way into every call, and the driver's devices and contexts.
#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "fake_cuda/driver/state.hpp"

namespace tilewire::fake {
namespace {

struct State {
  std::mutex mutex;
  std::condition_variable_any changed;
  bool started = false;
  std::array<CUctx_st, 8> contexts;
  std::vector<std::shared_ptr<void>> handles;
  std::map<const void*, const char*> live;
  std::string objections;
};

State& state() {
  static auto* const kState = new State;  // Threads of streams may outlive the statics.
  return *kState;
}

thread_local const char* function_now = "the GPU";
thread_local std::vector<CUcontext> stack;

// Counts the call, and says whether it is the one to fail.
bool sabotaged(std::string name, unsigned traits) {
  name = name.substr(0, name.find("_v"));
  if (name == "cuEventQuery" && std::exchange(manner().polling, false)) return false;
  if ((traits & kListed) != 0) thread().calls.push_back(name);
  return name == thread().sabotage.function && --thread().sabotage.nth == 0;
}

bool has(unsigned traits, Traits wanted) { return (traits & wanted) == wanted; }

const char* name_of(CUresult result) {
  switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
      return "CUDA_ERROR_OUT_OF_MEMORY";
    case CUDA_ERROR_NO_DEVICE:
      return "CUDA_ERROR_NO_DEVICE";
    case CUDA_ERROR_ILLEGAL_ADDRESS:
      return "CUDA_ERROR_ILLEGAL_ADDRESS";
    case CUDA_ERROR_UNKNOWN:
      return "CUDA_ERROR_UNKNOWN";
    default:
      return "CUDA_ERROR_OF_MISUSE";
  }
}

int attribute_of(CUdevice_attribute attribute) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return machine().capability;
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return machine().sms;
  require(attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
          "the fake lacks this attribute");
  return machine().descriptors ? 1 : 0;
}

}  // namespace

Machine& machine() {
  static Machine machine;
  return machine;
}

Thread& thread() {
  thread_local Thread thread;
  return thread;
}

Manner& manner() {
  thread_local Manner manner;
  return manner;
}

std::shared_ptr<void> lock() {
  return std::make_shared<std::lock_guard<std::mutex>>(state().mutex);
}
void wait_until(const std::function<bool()>& ready) { state().changed.wait(state().mutex, ready); }
void wake() { state().changed.notify_all(); }

Visit::Visit(const char* function, unsigned traits) : lock_(lock()) {
  function_now = function;
  require(!manner().in_callback, "called from a callback", CUDA_ERROR_NOT_PERMITTED);
  require(!has(traits, kOfDriver) || state().started, "before cuInit", CUDA_ERROR_NOT_INITIALIZED);
  CUctx_st* current = has(traits, kOfContext) ? &context() : nullptr;
  if (has(traits, kUnsafe)) require_safe_beside_captures();
  if (!thread().watched) return;
  if (sabotaged(function, traits)) result_ = thread().sabotage.result;
  if (current != nullptr) {
    if (result_ == CUDA_ERROR_ILLEGAL_ADDRESS) current->faulted = true;
    if (current->faulted) result_ = CUDA_ERROR_ILLEGAL_ADDRESS;
  }
  if (result_ != CUDA_SUCCESS && !has(traits, kTakesEffect)) throw Refusal{result_};
}

void object(const std::string& misuse) {
  state().objections += std::string(function_now) + ": " + misuse + "\n";
}

void require(bool holds, const char* misuse, CUresult result) {
  if (holds) return;
  object(misuse);
  throw Refusal{result};
}

void revive() {
  for (CUctx_st& context : state().contexts) context.faulted = false;
}

std::string take_objections() {
  const auto held = lock();
  return std::exchange(state().objections, {});
}

void enrol(const std::shared_ptr<void>& handle, const char* kind) {
  state().handles.push_back(handle);
  state().live.emplace(handle.get(), kind);
}

void require_live(const void* handle) {
  require(state().live.contains(handle), "the handle is not live", CUDA_ERROR_INVALID_HANDLE);
}

void release(const void* handle) {
  require_live(handle);
  state().live.erase(handle);
}

std::string leaks() {
  const auto held = lock();
  std::string text;
  for (const auto& [handle, kind] : state().live) {
    if (std::strcmp(kind, "module") != 0) text += std::string(kind) + "\n";
  }
  for (const CUctx_st& context : state().contexts) {
    if (context.modules > 1) text += "module\n";
    if (context.retained > context.modules) text += "context\n";
  }
  return text;
}

CUctx_st& context() {
  require(!stack.empty(), "no context is current", CUDA_ERROR_INVALID_CONTEXT);
  return *stack.back();
}

void require_gpu(int gpu) {
  require(gpu >= 0 && gpu < machine().gpus, "there is no such GPU", CUDA_ERROR_INVALID_DEVICE);
}

}  // namespace tilewire::fake

using namespace tilewire::fake;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NVIDIA's are in another style

CUresult cuGetErrorName(CUresult result, const char** name) {
  return serve(__func__, kOfThread, [&] { *name = name_of(result); });
}

CUresult cuGetErrorString(CUresult /*result*/, const char** text) {
  return serve(__func__, kOfThread, [&] { *text = "the driver says no"; });
}

CUresult cuInit(unsigned flags) {
  return serve(__func__, kListed, [&] {
    require(flags == 0, "the flags must be 0");
    if (machine().gpus == 0) throw Refusal{CUDA_ERROR_NO_DEVICE};
    state().started = true;
  });
}

CUresult cuDriverGetVersion(int* version) {
  return serve(__func__, kListed, [&] { *version = machine().driver_version; });
}

CUresult cuDeviceGetCount(int* count) {
  return serve(__func__, kOfDriver, [&] { *count = machine().gpus; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return serve(__func__, kOfDriver, [&] { require_gpu(*device = ordinal); });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return serve(__func__, kOfDriver, [&] {
    require_gpu(device);
    std::snprintf(name, length, "Fake GPU %d", device);
  });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return serve(__func__, kOfDriver, [&] {
    require_gpu(device);
    std::ranges::fill(uuid->bytes, static_cast<char>('a' + device));
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return serve(__func__, kOfDriver, [&] {
    require_gpu(device);
    *bytes = machine().memory_bytes;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return serve(__func__, kOfDriver, [&] {
    require_gpu(device);
    *value = attribute_of(attribute);
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return serve(__func__, kOfDriver, [&] {
    require_gpu(device);
    require_gpu(peer);
    *can = device != peer && device / machine().island == peer / machine().island ? 1 : 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return serve(__func__, kOfDriver, [&] {
    require_gpu(device);
    *context = &state().contexts.at(device);
    (*context)->gpu = device;
    ++(*context)->retained;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return serve(__func__, kOfDriver | kTakesEffect, [&] {
    require_gpu(device);
    require(state().contexts.at(device).retained > 0, "the context is not retained");
    --state().contexts.at(device).retained;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return serve(__func__, kOfThread, [&] { *context = stack.empty() ? nullptr : stack.back(); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return serve(__func__, kOfDriver, [&] {
    if (stack.empty()) throw Refusal{CUDA_ERROR_INVALID_CONTEXT};  // It is fair to ask.
    *device = context().gpu;
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return serve(__func__, kOfThread, [&] {
    require(context != nullptr && context->retained > 0, "the context is not retained");
    stack.push_back(context);
  });
}

CUresult cuCtxPopCurrent(CUcontext* popped) {
  return serve(__func__, kTakesEffect, [&] {
    CUctx_st& current = context();
    if (popped != nullptr) *popped = &current;
    stack.pop_back();
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
