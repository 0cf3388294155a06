// Optional back ends are modules beside the library, loaded on first need and never unloaded.
#pragma once

namespace tilewire {

struct Module {
  const char* file;
  const char* symbol;      // a function from `version` to the module's object, or to null
  int version;             // of that object's interface
  const char* built_with;  // for messages, as is the next
  const char* runs_with;

  // The object. Fails with TW_UNSUPPORTED.
  [[nodiscard]] void* load() const;
};

}  // namespace tilewire
