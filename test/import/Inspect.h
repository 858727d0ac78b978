// Ways for tests to look at imported layouts.

#ifndef RESHARD_TEST_IMPORT_INSPECT_H
#define RESHARD_TEST_IMPORT_INSPECT_H

#include "dialect/import/Import.h"

namespace reshard::test {

/// The text of `test/models/<name>.json`.
std::string realConfig(std::string_view name);

/// A config of the family with sizes of a few elements. `changes`, such as
/// `"vocab_size": 130`, override them.
std::string tinyConfig(std::string_view type, std::string_view changes = "");

Layouts import(std::string config, std::string train, std::string rollout,
               Placement placement = Placement::Colocated);

/// The message with which the import is refused, or `accepted`.
std::string refusal(std::string config, std::string train,
                    std::string rollout = "hf");

/// The dtype and shape of one local tensor, then its contents in memory order:
/// `bfloat16 [4,8] gate_proj[0:2] up_proj[0:2]`. `absent` if the rank has none.
std::string describe(const Layouts &layouts, Side side, Rank rank,
                     std::string_view name, int32_t chunk = 0);

/// Visits every element, so models must be tiny. Returns the first of these
/// rules that is broken, or nothing: each side holds every element of every
/// weight, no two pieces overlap in a buffer, rollout buffers have no gaps, and
/// no rank has two tensors of one name.
std::string firstFault(const Layouts &layouts);

} // namespace reshard::test

#endif // RESHARD_TEST_IMPORT_INSPECT_H
