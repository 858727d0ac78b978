#include "runtime/plan/PlanFile.h"

#include "runtime/plan/Codec.h"
#include "runtime/plan/Error.h"
#include "runtime/plan/Files.h"
#include "runtime/plan/Validate.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <bit>
#include <cstring>

namespace reshard {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::array<char, 4> planMagic{'R', 'P', 'L', 'N'};

struct Header {
  std::array<char, 4> magic = planMagic;
  uint32_t version = planFormatVersion;
  uint64_t bodyBytes = 0;
  uint64_t checksum = 0;
};

uint64_t checksumOf(std::string_view body) {
  return XXH3_64bits(body.data(), body.size());
}

Header readHeader(std::string_view bytes) {
  if (!bytes.starts_with(std::string_view(planMagic.data(), planMagic.size())))
    refuse("not a reshard plan; make one with `reshard compile`");
  Header header;
  if (bytes.size() < sizeof header)
    refuse("the plan is cut short at ", bytes.size(),
           " bytes; copy or compile it again");
  std::memcpy(&header, bytes.data(), sizeof header);
  return header;
}

Plan parse(std::string_view bytes, std::optional<Rank> rank) {
  Header header = readHeader(bytes);
  if (header.version < 1 || header.version > planFormatVersion)
    refuse("the plan has format version ", header.version,
           ", but this release reads versions 1 to ", planFormatVersion,
           "; upgrade reshard, or compile the plan again");
  std::string_view body = bytes.substr(sizeof header);
  if (body.size() != header.bodyBytes)
    refuse("the plan has ", body.size(), " bytes after its header, which says ",
           header.bodyBytes, "; copy or compile it again");
  if (checksumOf(body) != header.checksum)
    refuse("the plan is damaged: its checksum does not match; copy or compile "
           "it again");
  Plan plan = decodePlan(body, rank);
  validate(plan);
  return plan;
}

} // namespace

std::string serializePlan(const Plan &plan) {
  if (plan.partOf)
    refuse("only a whole plan can be saved, not one rank's part");
  std::string body = encodePlan(plan);
  Header header{.bodyBytes = body.size(), .checksum = checksumOf(body)};
  return body.insert(0, reinterpret_cast<const char *>(&header), sizeof header);
}

Plan parsePlan(std::string_view bytes) { return parse(bytes, std::nullopt); }

Plan parsePlanFor(std::string_view bytes, Rank rank) {
  return parse(bytes, rank);
}

uint64_t planChecksum(std::string_view bytes) {
  return readHeader(bytes).checksum;
}

Plan loadPlan(const std::filesystem::path &path) {
  std::string bytes = readFile(path);
  try {
    return parsePlan(bytes);
  } catch (const Error &error) {
    if (path == standardStream)
      throw;
    refuse(path.string(), ": ", error.what());
  }
}

} // namespace reshard
