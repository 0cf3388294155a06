// Streams and events, and the graphs that are captured from them.
#include <algorithm>
#include <thread>
#include <utility>

#include "fake_cuda/driver/state.hpp"

namespace tilewire::fake {

// NOLINTBEGIN(misc-use-internal-linkage): the driver's public types hold these

// What has been enqueued. Each runs on a thread of its own, once those before it are done.
struct Work {
  CUctx_st* context = nullptr;
  Task task;
  std::vector<std::shared_ptr<Work>> after;
  bool done = false;
};

using Works = std::vector<std::shared_ptr<Work>>;

// A graph's tasks replay one after another, which is an order that its edges allow.
struct Program {
  std::vector<Task> tasks;
  std::vector<std::shared_ptr<void>> user_objects;
};

// NOLINTEND(misc-use-internal-linkage)

}  // namespace tilewire::fake

using namespace tilewire::fake;

// NOLINTBEGIN(readability-identifier-naming): the names are NVIDIA's
struct CUstream_st {
  CUctx_st* context = nullptr;
  bool blocking = false;
  Works tail;
  CUgraph capture = nullptr;
};

struct CUevent_st {
  CUctx_st* context = nullptr;
  Works tail;
  CUgraph capture = nullptr;
};

struct CUgraph_st {
  Program program;
  CUstream origin = nullptr;  // until the capture ends
  CUstreamCaptureMode mode{};
  std::thread::id thread;
  bool invalid = false;
};

struct CUgraphExec_st {
  Program program;
};

struct CUuserObject_st {
  std::shared_ptr<void> reference;
};
// NOLINTEND(readability-identifier-naming)

namespace tilewire::fake {
namespace {

struct Queues {
  Works pending;
  std::vector<CUstream> streams;  // all that were ever made
  CUstream_st legacy[8];          // by GPU
};

Queues& queues() {
  static auto* const kQueues = new Queues;
  return *kQueues;
}

bool done(const Works& works) {
  return std::ranges::all_of(works, [](const auto& work) { return work->done; });
}

void await(const Works works) {  // NOLINT(performance-unnecessary-value-param): it may change
  wait_until([&] { return done(works); });
}

void perform(const std::shared_ptr<Work>& work) {
  auto held = lock();
  await(work->after);
  CUctx_st* context = work->context;
  const unsigned blocks = work->task.blocks;
  if (blocks != 0) context->running_blocks += blocks;
  if (blocks != 0 && std::cmp_greater(context->running_blocks, machine().sms)) {
    object("the blocks that wait for each other are not all resident");
  }
  held.reset();
  manner().in_callback = true;
  work->task.run();
  held = lock();
  if (blocks != 0) context->running_blocks -= blocks;
  work->task = {};
  work->after.clear();
  work->done = true;
  std::erase(queues().pending, work);
  wake();
}

Works start(CUctx_st* context, Task task, Works after) {
  auto work = std::make_shared<Work>(Work{context, std::move(task), std::move(after)});
  queues().pending.push_back(work);
  std::thread(perform, work).detach();
  return {work};
}

void append(Works& works, const Works& more) {
  works.insert(works.end(), more.begin(), more.end());
}

// Objects, and spoils the capture.
void forbid(CUgraph capture, const char* misuse,
            CUresult result = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
  if (capture == nullptr) return;
  capture->invalid = true;
  require(false, misuse, result);
}

CUgraph blocking_capture() {
  for (CUstream stream : queues().streams) {
    if (stream->context == &context() && stream->blocking && stream->capture != nullptr)
      return stream->capture;
  }
  return nullptr;
}

bool is_legacy(CUstream handle) { return handle == nullptr || handle == CU_STREAM_LEGACY; }

// The stream, with all that its next work must follow in its tail.
CUstream_st& use(CUstream handle) {
  CUstream_st& legacy = queues().legacy[context().gpu];
  if (is_legacy(handle)) {
    forbid(blocking_capture(), "the default stream is used while a blocking one is captured",
           CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    legacy.context = &context();
    for (CUstream other : queues().streams) {
      if (other->context == &context() && other->blocking) append(legacy.tail, other->tail);
    }
    return legacy;
  }
  CUstream_st& stream = live(handle);
  require(stream.context == &context(), "the stream is another context's",
          CUDA_ERROR_INVALID_HANDLE);
  if (stream.capture != nullptr && stream.capture->invalid)
    throw Refusal{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
  if (stream.blocking) append(stream.tail, legacy.tail);
  return stream;
}

const Works& tail_of(CUevent event) {
  forbid(live(event).capture, "the event was recorded in a capture", CUDA_ERROR_CAPTURED_EVENT);
  return event->tail;
}

// Asking does not spoil a capture.
CUgraph capture_of(CUstream stream, CUstreamCaptureStatus* status) {
  if (is_legacy(stream) && blocking_capture() != nullptr)
    throw Refusal{CUDA_ERROR_STREAM_CAPTURE_IMPLICIT};
  CUgraph capture = is_legacy(stream) ? nullptr : live(stream).capture;
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  if (capture == nullptr) return nullptr;
  *status =
      capture->invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  return capture->invalid ? nullptr : capture;
}

}  // namespace

void enqueue(CUstream stream, Task task) {
  CUstream_st& queue = use(stream);
  if (queue.capture != nullptr) {
    queue.capture->program.tasks.push_back(std::move(task));
  } else {
    queue.tail = start(queue.context, std::move(task), queue.tail);
  }
}

void finish_context() {
  Works own = queues().pending;
  std::erase_if(own, [](const auto& work) { return work->context != &context(); });
  await(own);
}

void settle() {
  const auto held = lock();
  wait_until([] { return queues().pending.empty(); });
}

void require_unused(uintptr_t begin, size_t bytes) {
  for (const auto& work : queues().pending) {
    for (const void* address : work->task.uses) {
      require(reinterpret_cast<uintptr_t>(address) - begin >= bytes, "pending work uses it");
    }
  }
}

void require_safe_beside_captures() {
  const CUstreamCaptureMode mode = manner().mode;
  for (CUstream stream : queues().streams) {
    CUgraph capture = stream->capture;
    if (capture == nullptr || mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    if (capture->thread == std::this_thread::get_id()
            ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
            : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && mode == capture->mode) {
      forbid(capture, "the thread's capture mode forbids it");
    }
  }
}

}  // namespace tilewire::fake

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NVIDIA's are in another style

// No capture mode allows this during a capture, even one of another thread.
CUresult cuCtxSynchronize() {
  return serve(__func__, kOfContext | kTakesEffect, [] {
    for (CUstream stream : queues().streams) {
      if (stream->context == &context())
        forbid(stream->capture, "a stream of the context is being captured");
    }
    finish_context();
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return serve(__func__, kOfContext, [&] {
    *(*stream = make<CUstream_st>("stream")) = {&context(), flags != CU_STREAM_NON_BLOCKING, {}};
    queues().streams.push_back(*stream);
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return serve(__func__, kOfContext | kTakesEffect, [&] {
    forbid(live(stream).capture, "the stream is being captured");
    release(stream);
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return serve(__func__, kOfContext | kUnsafe | kTakesEffect, [&] {
    const CUstream_st& queue = use(stream);
    forbid(queue.capture, "the stream is being captured");
    await(queue.tail);
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return serve(__func__, kOfContext, [&] {
    CUstream_st& queue = use(stream);
    CUgraph capture = live(event).capture;
    require(flags == 0 && (capture == nullptr || capture->origin != nullptr),
            "the flags are wrong, or the event's capture has ended");
    if (queue.capture != capture) {
      forbid(queue.capture, "the event is from outside the capture",
             CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
      if (is_legacy(stream)) forbid(capture, "the default stream cannot join a capture");
    }
    queue.capture = capture;
    append(queue.tail, event->tail);
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return serve(__func__, kOfContext, [&] { enqueue(stream, {[=] { function(data); }}); });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return serve(__func__, kOfContext,
               [&] { (*event = make<CUevent_st>("event"))->context = &context(); });
}

CUresult cuEventDestroy(CUevent event) {
  return serve(__func__, kOfContext | kTakesEffect, [&] { release(event); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return serve(__func__, kOfContext, [&] {
    const CUstream_st& queue = use(stream);
    require(live(event).context == queue.context, "the event is another context's",
            CUDA_ERROR_INVALID_HANDLE);
    event->capture = queue.capture;
    event->tail = queue.capture == nullptr ? queue.tail : Works{};
  });
}

CUresult cuEventQuery(CUevent event) {
  return serve(__func__, kOfContext | kUnsafe, [&] {
    manner().polling = !done(tail_of(event));
    if (manner().polling) throw Refusal{CUDA_ERROR_NOT_READY};
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return serve(__func__, kOfContext | kUnsafe | kTakesEffect, [&] { await(tail_of(event)); });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return serve(__func__, kOfThread, [&] { std::swap(*mode, manner().mode); });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return serve(__func__, kOfContext, [&] { capture_of(stream, status); });
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode** /*dependencies*/,
                                const CUgraphEdgeData** /*edges*/, size_t* /*count*/) {
  return serve(__func__, kOfContext, [&] {
    CUgraph capture = capture_of(stream, status);
    if (capture != nullptr && id != nullptr) *id = reinterpret_cast<cuuint64_t>(capture);
    if (capture != nullptr && graph != nullptr) *graph = capture;
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return serve(__func__, kOfContext, [&] {
    require(!is_legacy(stream) && use(stream).capture == nullptr, "it cannot begin a capture");
    *(stream->capture = make<CUgraph_st>("graph")) = {{}, stream, mode, std::this_thread::get_id()};
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return serve(__func__, kOfContext, [&] {
    CUgraph capture = live(stream).capture;
    require(capture != nullptr && capture->origin == stream, "no capture began on this stream");
    for (CUstream other : queues().streams) {
      if (other->capture == capture) other->capture = nullptr;
    }
    capture->origin = nullptr;
    *graph = capture->invalid ? nullptr : capture;
    if (!capture->invalid) return;
    release(capture);
    capture->program = {};
    throw Refusal{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return serve(__func__, kOfContext | kTakesEffect, [&] {
    require(live(graph).origin == nullptr, "the graph is being captured");
    release(graph);
    graph->program = {};
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long /*flags*/) {
  return serve(__func__, kOfContext, [&] {
    const Program& program = live(graph).program;
    (*executable = make<CUgraphExec_st>("executable graph"))->program = program;
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return serve(__func__, kOfContext | kTakesEffect, [&] {
    release(executable);
    executable->program = {};
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return serve(__func__, kOfContext, [&] {
    for (const Task& task : live(executable).program.tasks) enqueue(stream, task);
    enqueue(stream, {[kept_until_now = executable->program.user_objects] {}});
  });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn destroy, unsigned references,
                            unsigned flags) {
  return serve(__func__, kOfContext, [&] {
    require(references == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
            "the count or the flags are wrong");
    (*object = make<CUuserObject_st>("user object"))->reference = {
        data, [destroy](void* owned) { start(nullptr, {[=] { destroy(owned); }}, {}); }};
  });
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count) {
  return serve(__func__, kOfContext | kTakesEffect, [&] {
    require(count == 1, "the caller has one reference");
    release(object);
    object->reference.reset();
  });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count,
                                 unsigned flags) {
  return serve(__func__, kOfContext, [&] {
    require(count == 1, "the caller has one reference");
    live(graph).program.user_objects.push_back(live(object).reference);
    if (flags != CU_GRAPH_USER_OBJECT_MOVE) return;
    release(object);
    object->reference.reset();
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
