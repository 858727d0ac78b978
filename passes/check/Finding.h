// A fault that the checker has found, and where in the plan it is.

#ifndef RESHARD_PASSES_CHECK_FINDING_H
#define RESHARD_PASSES_CHECK_FINDING_H

#include "runtime/plan/Error.h"
#include "runtime/plan/Plan.h"

#include <variant>

namespace reshard {

/// A part of a plan, or none for the whole. Places are a stream's.
using Site =
    std::variant<std::monostate, const Buffer *, const Piece *, const Move *,
                 const Stream *, const Places *, const Send *, const Forward *,
                 const Collective *, const Action *, const HostBuffer *>;

struct Note {
  Site site;
  std::string text;
};

/// It is good for as long as the plan is.
class Finding : public Error {
public:
  template <typename... Parts>
  explicit Finding(Site site, const Parts &...parts)
      : Error(ErrorKind::Input, concat(parts...)), site(site) {}

  Finding note(Site where, std::string text) && {
    notes.push_back({where, std::move(text)});
    return std::move(*this);
  }

  Site site;
  std::vector<Note> notes;
};

} // namespace reshard

#endif // RESHARD_PASSES_CHECK_FINDING_H
