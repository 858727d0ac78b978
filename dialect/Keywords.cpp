#include "dialect/Keywords.h"

namespace reshard {
namespace {

using Words = std::span<const std::string_view>;

/// The spellings of an enumeration that the plan library already names.
template <auto last, auto nameOf> Words namesUpTo() {
  static const auto names = [] {
    std::array<std::string_view, static_cast<size_t>(last) + 1> result;
    for (size_t i = 0; i < result.size(); ++i)
      result[i] = nameOf(static_cast<decltype(last)>(i));
    return result;
  }();
  return names;
}

} // namespace

template <> Words keywords<Level>() {
  static constexpr std::string_view words[] = {"layouts", "moves", "rounds"};
  return words;
}

template <> Words keywords<Stage>() {
  static constexpr std::string_view words[] = {
      "import",         "add_operands", "intersect",        "choose_sources",
      "relay",          "schedule",     "form_collectives", "split_rounds",
      "assign_staging", "plan_memory"};
  return words;
}

template <> Words keywords<Carrier>() {
  static constexpr std::string_view words[] = {"send", "broadcast",
                                               "all_gather"};
  return words;
}

template <> Words keywords<Optimization>() {
  static constexpr std::string_view words[] = {
      "balance", "relay", "collectives", "merge", "pipeline"};
  return words;
}

template <> Words keywords<TensorRole>() {
  static constexpr std::string_view words[] = {"weight", "block_scale",
                                               "lora_a", "lora_b"};
  return words;
}

template <> Words keywords<RolloutMemory>() {
  static constexpr std::string_view words[] = {"resident", "engine", "managed"};
  return words;
}

template <> Words keywords<TargetDevice>() {
  static constexpr std::string_view words[] = {"cpu", "cuda"};
  return words;
}

template <> Words keywords<DType>() {
  return namesUpTo<lastDType, dtypeName>();
}

template <> Words keywords<ScaleType>() {
  return namesUpTo<ScaleType::E8M0, scaleTypeName>();
}

template <> Words keywords<Side>() {
  return namesUpTo<Side::Workspace, sideName>();
}

template <> Words keywords<BufferUse>() {
  return namesUpTo<BufferUse::Loader, bufferUseName>();
}

template <> Words keywords<StateKind>() {
  return namesUpTo<StateKind::Weights, stateKindName>();
}

} // namespace reshard
