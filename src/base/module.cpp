#include "base/module.hpp"

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <climits>
#include <filesystem>

#include "base/error.hpp"

namespace tilewire {
namespace {

// The loader remembers the directory, even if it found the library by a relative path.
std::filesystem::path library_directory() {
  Dl_info ignored{};
  void* library = nullptr;
  std::array<char, PATH_MAX> directory{};
  dladdr1(reinterpret_cast<void*>(&library_directory), &ignored, &library, RTLD_DL_LINKMAP);
  // It has no name for a program that the code was linked into, and no directory.
  if (library == nullptr || *static_cast<link_map*>(library)->l_name == '\0') {
    return std::filesystem::read_symlink("/proc/self/exe").parent_path();
  }
  dlinfo(library, RTLD_DI_ORIGIN, directory.data());
  return directory.data();
}

}  // namespace

void* Module::load() const {
  const std::filesystem::path path = library_directory() / file;
  if (!std::filesystem::exists(path)) {
    fail(TW_UNSUPPORTED, "tilewire was built without {}: there is no {}", built_with,
         path.string());
  }
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): its text is the thread's own
  if (module == nullptr) fail(TW_UNSUPPORTED, "cannot load {}: {}", runs_with, dlerror());
  auto* entry = reinterpret_cast<void* (*)(int)>(dlsym(module, symbol));
  void* object = entry == nullptr ? nullptr : entry(version);
  if (object == nullptr) {
    fail(TW_UNSUPPORTED, "{} is from another version of tilewire", path.string());
  }
  return object;
}

}  // namespace tilewire
