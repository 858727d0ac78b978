#include "dialect/Clusters.h"

#include "dialect/Keywords.h"
#include "dialect/Quantities.h"
#include "runtime/plan/Error.h"
#include "runtime/plan/Files.h"
#include "runtime/plan/Validate.h"

#include "llvm/ADT/SmallString.h"
#include "llvm/Support/DynamicLibrary.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/YAMLParser.h"

namespace reshard {
namespace {

namespace yaml = llvm::yaml;

/// Scalars by dotted key, such as `nic.bandwidth`.
using Settings = std::map<std::string, std::string>;

void flatten(yaml::MappingNode &mapping, const std::string &prefix,
             Settings &settings) {
  for (yaml::KeyValueNode &entry : mapping) {
    llvm::SmallString<64> storage;
    auto *name = llvm::dyn_cast_or_null<yaml::ScalarNode>(entry.getKey());
    if (!name)
      refuse("every key must be a name");
    std::string key = prefix + name->getValue(storage).str();
    yaml::Node *value = entry.getValue();
    auto *nested = llvm::dyn_cast_or_null<yaml::MappingNode>(value);
    if (nested && prefix.empty()) {
      flatten(*nested, key + ".", settings);
      continue;
    }
    auto *scalar = llvm::dyn_cast_or_null<yaml::ScalarNode>(value);
    if (!scalar)
      refuse(key, " needs one plain value");
    if (!settings.emplace(key, scalar->getValue(storage).str()).second)
      refuse(key, " is given twice");
  }
}

/// JSON is read as the YAML that it is.
Settings readSettings(const std::string &text) {
  std::string problem;
  llvm::SourceMgr sources;
  sources.setDiagHandler(
      [](const llvm::SMDiagnostic &diagnostic, void *out) {
        *static_cast<std::string *>(out) =
            concat("line ", diagnostic.getLineNo(), ": ",
                   diagnostic.getMessage().str());
      },
      &problem);
  yaml::Stream stream(text, sources);
  Settings settings;
  try {
    yaml::document_iterator document = stream.begin();
    auto *root = llvm::dyn_cast_or_null<yaml::MappingNode>(document->getRoot());
    if (!root)
      refuse("expected JSON or YAML with keys, such as `ranks_per_host: 8`");
    flatten(*root, "", settings);
    if (++document != stream.end())
      refuse("expected one cluster, but more follows it");
  } catch (const Error &) {
    // A syntax error is the cause of whatever else went wrong.
    if (problem.empty())
      throw;
  }
  if (!problem.empty())
    refuse(problem);
  return settings;
}

class SettingsReader {
public:
  explicit SettingsReader(Settings settings) : settings(std::move(settings)) {}

  void read(const char *key, std::string &text) {
    text = take(key).value_or(text);
  }

  void read(const char *key, int32_t &count) {
    if (auto text = take(key);
        text && llvm::StringRef(*text).getAsInteger(10, count))
      refuse(key, " is '", *text, "', not a whole number");
  }

  void read(const char *key, int64_t &bytes) {
    if (auto text = take(key))
      bytes = parseBytes(*text, key);
  }

  void read(const char *key, Link &link) {
    std::string bandwidth = concat(key, ".bandwidth");
    if (auto text = take(bandwidth)) {
      llvm::StringRef size = *text;
      size.consume_back("/s");
      if (size.ends_with("b"))
        refuse(bandwidth, " is '", *text, "'; write bytes, as in 50GB/s");
      link.bandwidth = static_cast<double>(parseBytes(size, bandwidth));
    }
    std::string latency = concat(key, ".latency");
    if (auto text = take(latency))
      link.latency = parseSeconds(*text, latency);
  }

  void refuseLeftovers() const {
    if (settings.empty())
      return;
    refuse("unknown key ", settings.begin()->first, "; expected ",
           listOf(known));
  }

private:
  std::optional<std::string> take(const std::string &key) {
    known.push_back(key);
    auto entry = settings.extract(key);
    return entry ? std::optional(entry.mapped()) : std::nullopt;
  }

  Settings settings;
  std::vector<std::string> known;
};

/// docs/clusters.md has the sources. A link runs at the share of its peak that
/// has been reported for an H100's.
std::vector<Cluster> presets() {
  constexpr int64_t gigabyte = 1'000'000'000;
  Cluster h100 = defaultCluster();
  h100.chosen = true;

  Cluster h200 = h100;
  h200.name = "h200x8";
  h200.deviceMemory = 141 * gigabyte;
  h200.device.bandwidth = 4800e9;

  Cluster b200 = h100;
  b200.name = "b200x8";
  b200.deviceMemory = 180 * gigabyte;
  b200.device.bandwidth = 8000e9;
  b200.local.bandwidth = 756e9;

  Cluster rack = b200;
  rack.name = "gb200x72";
  rack.ranksPerHost = rack.nicsPerHost = 72;
  rack.hostMemory = 17'000 * gigabyte;

  Cluster a100 = h100;
  a100.name = "a100x8";
  a100.device.bandwidth = 2039e9;
  a100.pcie.bandwidth = 27e9;
  a100.local.bandwidth = 252e9;
  a100.nic.bandwidth = 23e9;

  Cluster ethernet = h100;
  ethernet.name = "h100x8-ethernet";
  ethernet.nicsPerHost = 1;
  ethernet.nic = {11.5e9, 30e-6};
  return {h100, h200, b200, rack, a100, ethernet};
}

std::optional<Cluster> presetNamed(llvm::StringRef name) {
  for (Cluster &cluster : presets())
    if (name.equals_insensitive(cluster.name))
      return std::move(cluster);
  return std::nullopt;
}

std::string presetNames() {
  std::vector<std::string> names;
  for (const Cluster &cluster : presets())
    names.push_back(cluster.name);
  return listOf(names, "and");
}

Cluster readCluster(Settings settings, const std::string &name) {
  std::optional<Cluster> base = presets().front();
  if (auto entry = settings.extract("base")) {
    base = presetNamed(entry.mapped());
    if (!base)
      refuse("base is '", entry.mapped(), "'; the built-in clusters are ",
             presetNames());
  }
  Cluster cluster = *base;
  cluster.name = name;
  SettingsReader reader(std::move(settings));
  reader.read("name", cluster.name);
  reader.read("ranks_per_host", cluster.ranksPerHost);
  if (base->nicsPerHost == base->ranksPerHost)
    cluster.nicsPerHost = cluster.ranksPerHost;
  reader.read("nics_per_host", cluster.nicsPerHost);
  reader.read("device_memory", cluster.deviceMemory);
  reader.read("host_memory", cluster.hostMemory);
  reader.read("local_peer_memory", cluster.localPeerMemory);
  reader.read("remote_peer_memory", cluster.remotePeerMemory);
  reader.read("device", cluster.device);
  reader.read("pcie", cluster.pcie);
  reader.read("local", cluster.local);
  reader.read("nic", cluster.nic);
  reader.refuseLeftovers();
  validate(cluster);
  if (cluster.nicsPerHost > cluster.ranksPerHost)
    refuse("nics_per_host is ", cluster.nicsPerHost,
           ", but a rank uses one NIC", "; write at most ranks_per_host, ",
           cluster.ranksPerHost);
  return cluster;
}

} // namespace

Cluster defaultCluster() {
  // Bandwidths and the 12 MiB per NCCL channel are as others have reported
  // them. Latencies, host memory and channel counts are assumptions.
  constexpr int64_t channel = int64_t{12} << 20;
  return {.name = "h100x8",
          .ranksPerHost = 8,
          .nicsPerHost = 8,
          .deviceMemory = int64_t{80} * 1000 * 1000 * 1000,
          .hostMemory = int64_t{2} << 40,
          .localPeerMemory = 32 * channel,
          .remotePeerMemory = channel,
          .device = {3350e9, 5e-6},
          .pcie = {55e9, 10e-6},
          .local = {378e9, 10e-6},
          .nic = {46e9, 10e-6}};
}

Cluster loadCluster(const std::string &nameOrPath) {
  std::error_code unknown;
  bool exists = std::filesystem::exists(nameOrPath, unknown);
  // A file takes precedence over any preset but the default.
  if (std::optional<Cluster> preset = presetNamed(nameOrPath);
      preset && (nameOrPath == defaultCluster().name ||
                 !std::filesystem::is_regular_file(nameOrPath, unknown)))
    return *preset;
  if (!exists)
    refuse("cluster ", nameOrPath, " is neither h100x8 nor a JSON or YAML ",
           "file; the built-in clusters are ", presetNames());
  std::string text = readFile(nameOrPath);
  try {
    return readCluster(readSettings(text),
                       std::filesystem::path(nameOrPath).stem().string());
  } catch (const Error &error) {
    refuse(nameOrPath, ": ", error.what());
  }
}

TargetDevice localDevice() {
  if (const char *visible = std::getenv("CUDA_VISIBLE_DEVICES");
      visible && (*visible == '\0' || *visible == '-'))
    return TargetDevice::Cpu;
  auto driver = llvm::sys::DynamicLibrary::getPermanentLibrary("libcuda.so.1");
  // This call opens no GPU, and fails in the toolkit's stub of the driver.
  auto *getVersion = reinterpret_cast<int (*)(int *)>(
      driver.getAddressOfSymbol("cuDriverGetVersion"));
  int version = 0;
  return getVersion && getVersion(&version) == 0 ? TargetDevice::Cuda
                                                 : TargetDevice::Cpu;
}

} // namespace reshard
