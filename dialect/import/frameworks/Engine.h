// The modules that vLLM and SGLang have in common. The two differ in who holds
// what, and in a few names.

#ifndef RESHARD_DIALECT_IMPORT_FRAMEWORKS_ENGINE_H
#define RESHARD_DIALECT_IMPORT_FRAMEWORKS_ENGINE_H

#include "dialect/import/frameworks/Quantization.h"

namespace reshard::importer {

struct EngineNames {
  /// Before the names of the decoder and its head.
  std::string decoderPrefix;
  std::string fusedLatents;
  std::string visionQkv;
  /// Between `experts.` and `w13_weight`. The rest become aliases.
  std::vector<std::string> expertInfixes = {""};
};

/// What one worker holds.
struct Worker {
  Ranks ranks;
  Range layers;
  /// In the order in which they are stacked.
  std::vector<Range> experts;
  Cut attention, mlp, shared, expertWidth, embedding, head, vision;
  /// The width of a vision tower's MLP is padded to a multiple of this.
  int64_t visionMultiple = 1;
  bool hasTower = true;
  bool hasEmbedding = false;
  bool hasPositions = false;
  bool hasFinalNorm = false;
  bool hasHead = false;
  /// A tied head is the worker's own embedding, and not a copy.
  bool sharesHead = true;
};

class Engine {
public:
  Engine(const Job &job, EngineNames names);

  /// Whether `cut` leaves every quantised block of an MLP on one rank.
  bool cutsBetweenBlocks(Block block, Cut cut) const;
  void place(const Worker &worker) const;

private:
  bool holds(const Worker &worker, const Param &param) const;
  /// Nothing for a parameter that is fused into another.
  std::optional<Local> localOf(const Worker &worker, const Param &param) const;
  Local named(const Param &param, const std::string &module, Shard shard) const;
  Local vocabulary(const Worker &worker, const Param &param) const;
  Local visionMlp(const Worker &worker, const Param &param) const;
  Local experts(const Worker &worker, const Param &param) const;
  Local scalesOf(const Param &param, const Local &weight) const;

  const Job &job;
  const Model &model;
  EngineNames names;
  std::optional<Quantization> quantization;
  /// The BlockScale of each tensor that is quantised.
  std::vector<Id> scaleOf;
};

} // namespace reshard::importer

#endif // RESHARD_DIALECT_IMPORT_FRAMEWORKS_ENGINE_H
