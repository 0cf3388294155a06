#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "support/system.hpp"

// NOLINTBEGIN(concurrency-mt-unsafe): there is one thread
int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);

  // No setting of the user's, and no launcher's variable, may reach the library.
  std::vector<std::string> inherited;
  for (char** entry = environ; *entry != nullptr; ++entry) inherited.emplace_back(*entry);
  for (const std::string& entry : inherited) {
    if (entry.starts_with("TILEWIRE_TEST_")) continue;
    for (const char* prefix : {"TILEWIRE_", "RANK=", "WORLD_SIZE=", "MASTER_", "TORCHELASTIC_",
                               "OMPI_", "PMI", "SLURM_"}) {
      if (entry.starts_with(prefix)) unsetenv(entry.substr(0, entry.find('=')).c_str());
    }
  }

  if (std::getenv("TILEWIRE_TEST_SIM") != nullptr) setenv("TILEWIRE_DEVICE", "sim", /*replace=*/1);

  // Properties are seeded, unless the user asks for other cases.
  const char* cases = tilewire::test::full() ? "seed=1 max_success=2000" : "seed=1 max_success=150";
  setenv("RC_PARAMS", cases, /*replace=*/0);
  return RUN_ALL_TESTS();
}
// NOLINTEND(concurrency-mt-unsafe)
