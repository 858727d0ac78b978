#include "dialect/import/Spec.h"

#include "dialect/import/Config.h"
#include "dialect/import/Spellings.h"
#include "runtime/plan/Validate.h"

#include <charconv>

namespace reshard::importer {
namespace {

std::string_view trim(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

template <typename Number>
std::optional<Number> parseNumber(std::string_view text, Number least,
                                  Number most) {
  Number value{};
  const char *end = std::to_address(text.end());
  auto [stop, error] =
      std::from_chars(std::to_address(text.begin()), end, value);
  if (error == std::errc() && stop == end && value >= least && value <= most)
    return value;
  return std::nullopt;
}

} // namespace

void Cut::mustDivide(int64_t size, std::string_view what) const {
  if (size % count != 0)
    throw BadSize(key, label, '=', count, " does not divide ", size, ' ', what);
}

Spec::Spec(std::string_view text) {
  size_t colon = text.find(':');
  spelling = framework =
      respell(Vocabulary::Framework, trim(text.substr(0, colon)));
  if (colon == text.npos)
    return;
  for (std::string_view entry : split(text.substr(colon + 1), ',')) {
    if (trim(entry).empty())
      continue;
    size_t equals = entry.find('=');
    if (equals == entry.npos)
      refuse("expected key=value, such as tp=2, but found ", quote(entry));
    std::string key = respell(Vocabulary::Key, trim(entry.substr(0, equals)));
    std::string value(trim(entry.substr(equals + 1)));
    // These are the names of modules.
    if (key != "lora_targets")
      value = respell(Vocabulary::Value, value);
    spelling += concat(values.empty() ? ':' : ',', key, '=', value);
    if (!values.emplace(key, value).second)
      refuse("the key ", quote(key), " is given twice; keep one");
  }
  if (this->text("dtype") == "auto")
    erase("dtype");
  // The frameworks leave these unset by giving them None.
  for (std::string_view key : {"vpp", "etp", "first", "last", "dense_tp"})
    if (this->text(key) == "none")
      erase(key);
  if (framework == "vllm" && has("enable_expert_parallel")) {
    bool enabled =
        choice("enable_expert_parallel", {"true", "false"}) == "true";
    int64_t ep = enabled ? size("tp") * size("dp") : 1;
    if (size("ep", ep) != ep)
      reject(
          "ep",
          concat(ep, ", as enable_expert_parallel says; keep one of the two"));
    set("ep", ep);
    erase("enable_expert_parallel");
  }
}

void Spec::allowOnly(std::string_view keys) const {
  std::vector<std::string_view> allowed = split(keys, ' ');
  for (const auto &[key, value] : values)
    if (std::ranges::find(allowed, key) == allowed.end())
      refuse(framework, " has no key ", quote(key), "; expected ",
             listOf(allowed));
}

std::string_view Spec::text(std::string_view key) const {
  auto found = values.find(key);
  return found == values.end() ? std::string_view() : found->second;
}

void Spec::reject(std::string_view key, std::string_view expected) const {
  refuse(key, " is ", quote(text(key)), "; expected ", expected);
}

int64_t Spec::size(std::string_view key, int64_t fallback) const {
  if (!has(key))
    return fallback;
  if (auto value = parseNumber<int64_t>(text(key), 1, maxDimension))
    return *value;
  reject(key, concat("an integer from 1 to ", maxDimension));
}

double Spec::positive(std::string_view key, double fallback) const {
  if (!has(key))
    return fallback;
  if (auto value = parseNumber(text(key), 1e-9, 1e9))
    return *value;
  reject(key, "a number from 1e-9 to 1e9");
}

std::string_view
Spec::choice(std::string_view key,
             std::initializer_list<std::string_view> options) const {
  for (std::string_view option : options)
    if (!has(key) || text(key) == option)
      return option;
  reject(key, listOf(options));
}

DType Spec::dtype(std::string_view key, DType fallback) const {
  if (!has(key))
    return fallback;
  std::optional<DType> dtype = parseDType(text(key));
  if (!dtype || !isCastable(*dtype))
    reject(key, "float32, bfloat16 or float16 (FP8 is written quant=fp8)");
  return *dtype;
}

std::vector<Rank> Spec::ranks() const {
  std::vector<Rank> ranks;
  std::vector<bool> seen(maxRanks);
  for (std::string_view run : split(text("ranks"), '+')) {
    std::vector<std::string_view> ends = split(run, '-');
    auto first = parseNumber<Rank>(ends.front(), 0, maxRanks - 1);
    auto last = parseNumber<Rank>(ends.back(), first.value_or(0), maxRanks - 1);
    if (!first || !last || ends.size() > 2)
      reject("ranks", concat("ascending runs of ranks below ", maxRanks,
                             ", such as 0-3+8-11"));
    for (Rank rank = *first; rank <= *last; ++rank) {
      if (seen[rank])
        reject("ranks", concat("each rank once, but ", rank, " is repeated"));
      seen[rank] = true;
      ranks.push_back(rank);
    }
  }
  return ranks;
}

void Spec::set(std::string_view key, int64_t value) {
  values[std::string(key)] = std::to_string(value);
}

} // namespace reshard::importer
