// The value of every logical element, from its coordinates and a version.

#ifndef RESHARD_TEST_RUNTIME_ORACLE_H
#define RESHARD_TEST_RUNTIME_ORACLE_H

#include "runtime/plan/Layouts.h"

namespace reshard::test {

using Point = std::array<int64_t, numDims>;

class Oracle {
public:
  Oracle(const Layouts &layouts, int version);

  /// What the trainer holds.
  float stored(Id tensor, Point point) const;
  /// What a rollout buffer of `dtype` should hold, before the last cast: merged
  /// with LoRA, and scaled if it is FP8.
  float expected(Id tensor, Point point, DType dtype) const;

private:
  float merged(Id tensor, Point point) const;
  float scaleOf(Id tensor, Point block) const;

  struct Facts {
    DType trainType = DType::F32;
    Id loraA = noId;
    Id loraB = noId;
  };

  const Layouts &layouts;
  int version;
  std::vector<Facts> facts;
  mutable std::map<std::pair<Id, Point>, float> scales;
};

} // namespace reshard::test

#endif // RESHARD_TEST_RUNTIME_ORACLE_H
