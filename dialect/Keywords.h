// The compiler's enumerations, and how IR and flags spell them.

#ifndef RESHARD_DIALECT_KEYWORDS_H
#define RESHARD_DIALECT_KEYWORDS_H

#include "runtime/plan/Error.h"
#include "runtime/plan/Plan.h"

namespace reshard {

/// Which kinds of op a transition has.
enum class Level : uint8_t { Layouts, Moves, Rounds };

/// The passes, in order.
enum class Stage : uint8_t {
  Import,
  AddOperands,
  Intersect,
  ChooseSources,
  Relay,
  Schedule,
  FormCollectives,
  SplitRounds,
  AssignStaging,
  PlanMemory,
};

constexpr Level levelAfter(Stage stage) {
  if (stage < Stage::Intersect)
    return Level::Layouts;
  return stage < Stage::AssignStaging ? Level::Moves : Level::Rounds;
}

enum class Carrier : uint8_t { Send, Broadcast, AllGather };

/// What `--disable` can turn off.
enum class Optimization : uint8_t {
  Balance,
  Relay,
  Collectives,
  Merge,
  Pipeline
};

/// The spellings of an enumeration, indexed by its values.
template <typename Enum> std::span<const std::string_view> keywords();
template <> std::span<const std::string_view> keywords<Level>();
template <> std::span<const std::string_view> keywords<Stage>();
template <> std::span<const std::string_view> keywords<Carrier>();
template <> std::span<const std::string_view> keywords<Optimization>();
template <> std::span<const std::string_view> keywords<DType>();
template <> std::span<const std::string_view> keywords<ScaleType>();
template <> std::span<const std::string_view> keywords<Side>();
template <> std::span<const std::string_view> keywords<BufferUse>();
template <> std::span<const std::string_view> keywords<TensorRole>();
template <> std::span<const std::string_view> keywords<StateKind>();
template <> std::span<const std::string_view> keywords<RolloutMemory>();
template <> std::span<const std::string_view> keywords<TargetDevice>();

template <typename Enum> std::string_view keywordOf(Enum value) {
  return keywords<Enum>()[static_cast<size_t>(value)];
}

template <typename Enum>
std::optional<Enum> fromKeyword(std::string_view keyword) {
  auto all = keywords<Enum>();
  auto found = std::ranges::find(all, keyword);
  if (found == all.end())
    return std::nullopt;
  return static_cast<Enum>(found - all.begin());
}

} // namespace reshard

#endif // RESHARD_DIALECT_KEYWORDS_H
