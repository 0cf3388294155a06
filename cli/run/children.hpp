#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace tilewire::cli {

// Owns every process that this one starts from now on, and all that those start, even if they leave
// their session or outlive their parent. The destructor kills them.
class Descendants {
 public:
  Descendants();
  Descendants(const Descendants&) = delete;
  Descendants& operator=(const Descendants&) = delete;
  ~Descendants();

  // Those that are this process's children now, by birth or adoption, and have not been waited for.
  [[nodiscard]] std::vector<pid_t> eldest() const;

 private:
  std::vector<pid_t> inherited_;  // From before an exec: not ours to end.
};

// For a status from waitpid: what a shell would report, and words such as "exited with code 3".
int exit_status(int status);
std::string describe_end(int status);

}  // namespace tilewire::cli
