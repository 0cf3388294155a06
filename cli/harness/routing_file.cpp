#include "harness/routing_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>
#include <string_view>
#include <system_error>
#include <utility>

#include "harness/failure.hpp"

namespace tilewire::harness {
namespace {

using Json = nlohmann::json;

constexpr int64_t kUniformExperts = 64;
constexpr int64_t kUniformTopK = 6;
constexpr int64_t kCountsTopK = 8;  // Counts do not record it. This is DeepSeek-V3's.
constexpr int64_t kMaxLayer = 1 << 20;
constexpr size_t kMaxFileBytes = size_t{256} << 20;  // Every rank holds the whole file.
constexpr double kMaxWeightSum = 10000;              // Keeps the workload's sums within float16.
constexpr double kMaxCount = 1e18;

std::string read_file(const std::string& path) {
  const auto limit = [](uintmax_t bytes) {
    if (bytes > kMaxFileBytes) fail("is over the limit of {} MiB", kMaxFileBytes >> 20);
  };
  if (std::filesystem::is_regular_file(path)) limit(std::filesystem::file_size(path));
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 1 << 16> block{};
  while (file) {
    file.read(block.data(), block.size());
    text.append(block.data(), file.gcount());
    limit(text.size());
  }
  if (!file.eof()) fail("cannot be read: {}", std::generic_category().message(errno));
  return text;
}

// `text` starts on line `first_line` of its file. `hint` says what was expected.
Json parse(std::string_view text, size_t first_line, const char* hint) {
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    const std::string_view before = text.substr(0, error.byte - 1);
    // The message is "[id] parse error at PLACE: CAUSE", and may go on to quote a long token.
    std::string_view cause = error.what();
    cause = cause.substr(cause.find(": ") + 2);
    fail("line {}, column {}: not valid JSON in UTF-8: {} ({})",
         first_line + std::ranges::count(before, '\n'), before.size() - before.rfind('\n'),
         cause.substr(0, cause.find("; last read")), hint);
  } catch (const Json::out_of_range&) {
    if (text.contains('\n')) fail("a number is too large for a float64");
    fail("line {}: a number is too large for a float64", first_line);
  }
}

std::string show(const Json& value) {
  if (value.is_structured()) return fmt::format("an {}", value.type_name());
  return fmt::format("{:.40}", value.dump());
}

// Accepts 3.0 for 3, which is how many programs write it.
int64_t whole_number(const Json& value, std::string_view name, int64_t low, int64_t high) {
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number != std::floor(number) || number < static_cast<double>(low) ||
      number > static_cast<double>(high)) {
    fail("{} is {}, but must be a whole number from {} to {}", name, show(value), low, high);
  }
  return static_cast<int64_t>(number);
}

// The value at `key`, unless that is missing or null.
const Json* field(const Json& record, const char* key) {
  const auto found = record.find(key);
  return found == record.end() || found->is_null() ? nullptr : &*found;
}

// A number that an option and several lines may each state.
class Agreed {
 public:
  Agreed(std::optional<int64_t> option, const char* flag) : value_(option), source_(flag) {}

  void state(int64_t value, std::string_view name, size_t line) {
    if (!value_) {
      value_ = value;
      source_ = fmt::format("line {}", line);
    } else if (value != *value_) {
      fail("{} is {}, but {} makes it {}", name, value, source_, *value_);
    }
  }
  [[nodiscard]] int64_t value_or(int64_t fallback) const { return value_.value_or(fallback); }
  [[nodiscard]] const std::string& source() const { return source_; }

 private:
  std::optional<int64_t> value_;
  std::string source_;
};

// The layer that the user chose, or all.
template <class Layer>
std::vector<Layer> choose_layers(std::map<int64_t, Layer> layers, std::optional<int64_t> wanted) {
  std::vector<Layer> chosen;
  std::vector<int64_t> numbers;
  for (auto& [number, layer] : layers) {
    numbers.push_back(number);
    if (wanted.value_or(number) == number) chosen.push_back(std::move(layer));
  }
  if (wanted && chosen.empty()) {
    fail("has no tokens in layer {}; layers with tokens: {}", *wanted, fmt::join(numbers, ", "));
  }
  return chosen;
}

// JSON lines, one for each token.
class TraceReader {
 public:
  explicit TraceReader(const RoutingOptions& options)
      : layer_(options.layer),
        num_experts_(options.num_experts, "--experts"),
        top_k_(options.top_k, "--top-k") {}

  std::unique_ptr<Routing> read(std::string_view text) {
    for (line_ = 1; !text.empty(); ++line_) {
      const std::string_view line = text.substr(0, text.find('\n'));
      text.remove_prefix(std::min(line.size() + 1, text.size()));
      if (line.find_first_not_of(" \t\r") == std::string_view::npos) continue;
      const Json record = parse(line, line_, "a trace has one object on each line");
      try {
        add(record);
      } catch (const std::runtime_error& error) {
        fail("line {}: {}", line_, error.what());
      }
    }
    if (layers_.empty()) fail("has neither lines with topk_ids nor a logical_count");
    const int64_t num_experts = num_experts_.value_or(highest_id_ + 1);
    if (highest_id_ >= num_experts) {
      fail("line {}: topk_ids names expert {}, but {} makes num_experts {} (ids start at 0)",
           highest_id_line_, highest_id_, num_experts_.source(), num_experts);
    }
    return recorded_routing(choose_layers(std::move(layers_), layer_), num_experts,
                            top_k_.value_or(0));
  }

 private:
  void add(const Json& record) {
    if (!record.is_object()) fail("holds {}, but must hold one JSON object", show(record));
    if (const Json* ids = field(record, "topk_ids")) {
      add_token(*ids, record);
      return;
    }
    const Json* type = field(record, "type");
    const Json* num_experts = field(record, "num_experts");
    const Json* top_k = field(record, "top_k");
    const bool is_meta = type ? *type != "route" : num_experts != nullptr || top_k != nullptr;
    if (!is_meta) fail("has no topk_ids");
    if (num_experts) {
      num_experts_.state(whole_number(*num_experts, "num_experts", 1, kMaxExperts), "num_experts",
                         line_);
    }
    if (top_k) top_k_.state(whole_number(*top_k, "top_k", 1, kMaxTopK), "top_k", line_);
  }

  void add_token(const Json& ids, const Json& record) {
    if (!ids.is_array()) fail("topk_ids is {}, but must be an array", show(ids));
    const char* const length = "the length of topk_ids";
    top_k_.state(whole_number(ids.size(), length, 1, kMaxTopK), length, line_);
    const Json* layer = field(record, "layer");
    Routes& routes = layers_[layer ? whole_number(*layer, "layer", 0, kMaxLayer) : 0];
    for (const Json& value : ids) {
      const int64_t id = whole_number(value, "an id in topk_ids", -1, kMaxExperts - 1);
      routes.ids.push_back(static_cast<int32_t>(id));
      if (id > highest_id_) {
        highest_id_ = id;
        highest_id_line_ = line_;
      }
    }
    const Json* weights = field(record, "topk_weights");
    if (!weights) {
      routes.weights.resize(routes.ids.size(), 1.0F / static_cast<float>(ids.size()));
      return;
    }
    if (!weights->is_array() || weights->size() != ids.size()) {
      fail("topk_weights must be an array of {} numbers, one for each id", ids.size());
    }
    double sum = 0;
    for (const Json& weight : *weights) {
      if (!weight.is_number()) fail("topk_weights holds {}, which is no number", show(weight));
      sum += std::abs(weight.get<double>());
      if (sum > kMaxWeightSum) fail("topk_weights sum to over the limit of {}", kMaxWeightSum);
      routes.weights.push_back(weight.get<float>());
    }
  }

  std::optional<int64_t> layer_;
  Agreed num_experts_;
  Agreed top_k_;
  std::map<int64_t, Routes> layers_;
  size_t line_ = 0;
  int64_t highest_id_ = 0;
  size_t highest_id_line_ = 0;
};

// SGLang's statistics: logical_count[layer][expert].
std::unique_ptr<Routing> read_counts(std::string_view text, const RoutingOptions& options) {
  const Json document = parse(text, 1, "counts are one object for the whole file");
  const Json* table = field(document, "logical_count");
  if (!table || !table->is_array()) fail("logical_count must be a top-level array of layers");
  const int64_t top_k = options.top_k.value_or(kCountsTopK);
  std::map<int64_t, std::vector<double>> layers;
  for (int64_t layer = 0; layer < std::ssize(*table); ++layer) {
    const Json& row = table->at(layer);
    const std::string name = fmt::format("logical_count[{}]", layer);
    if (!row.is_array()) fail("{} is {}, but must be an array of counts", name, show(row));
    const int64_t experts = whole_number(row.size(), "the length of " + name, 1, kMaxExperts);
    const int64_t expected = options.num_experts.value_or(table->front().size());
    if (experts != expected) {
      fail("{} has {} experts, but {} makes it {}", name, experts,
           options.num_experts ? "--experts" : "logical_count[0]", expected);
    }
    std::vector<double> counts;
    for (const Json& count : row) {
      if (!count.is_number() || count < 0 || count > kMaxCount) {
        fail("{}[{}] is {}, but must be a count from 0 to {}", name, counts.size(), show(count),
             kMaxCount);
      }
      counts.push_back(count.get<double>());
    }
    const int64_t used = experts - std::ranges::count(counts, 0.0);
    if (used == 0) continue;  // A dense layer.
    if (used < top_k && options.layer.value_or(layer) == layer) {
      fail("{} uses {} experts, too few for top-{}; give the model's --top-k", name, used, top_k);
    }
    layers[layer] = std::move(counts);
  }
  if (layers.empty()) fail("logical_count has no count above zero");
  return popular_routing(choose_layers(std::move(layers), options.layer), top_k);
}

}  // namespace

std::unique_ptr<Routing> open_routing(const RoutingOptions& options) {
  if (options.file.empty()) {
    return uniform_routing(options.num_experts.value_or(kUniformExperts),
                           options.top_k.value_or(kUniformTopK));
  }
  try {
    const std::string text = read_file(options.file);
    const auto has = [&](const char* key) { return text.contains(key); };
    if (has("\"logical_count\"") && !has("\"topk_ids\"")) return read_counts(text, options);
    return TraceReader(options).read(text);
  } catch (const std::runtime_error& error) {
    fail("{}: {}", options.file, error.what());
  }
}

}  // namespace tilewire::harness
