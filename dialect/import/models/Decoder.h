// The blocks from which model families are put together.

#ifndef RESHARD_DIALECT_IMPORT_MODELS_DECODER_H
#define RESHARD_DIALECT_IMPORT_MODELS_DECODER_H

#include "dialect/import/models/Architectures.h"
#include "runtime/plan/Validate.h"

namespace reshard::importer {

inline constexpr int64_t maxHeads = 4096;

/// Adds modules that share a block, a name prefix and a set of layers.
struct Scope {
  Model &model;
  Block block;
  std::string prefix;
  std::vector<Range> layers = {Range{}};
  /// Linear weights are stored as [in, out].
  bool transposed = false;

  void linear(Part part, const std::string &name, int64_t out, int64_t in,
              bool bias = false) const;
  void norm(Part part, const std::string &name, int64_t size,
            bool bias = false) const;
  /// `gate_proj`, `up_proj` and `down_proj`.
  void gatedMlp(int64_t hidden, int64_t width, bool bias = false) const;
};

/// Adds the head that the config's architecture has: a language model's, tied
/// or not, or a critic's `score`.
void addHead(const Config &config, Model &model, bool tied);

struct AttentionOptions {
  bool qkvBias = false;
  bool outBias = false;
  bool qkNorm = false;
  /// Where the config gives none. 0 means hidden size over heads.
  int64_t headSize = 0;
};

/// A decoder with Llama's names. Construction adds the embedding and the norms.
class Decoder {
public:
  Decoder(const Config &config, Model &model);

  /// `prefix` follows `model.layers.{layer}.`.
  Scope scope(Block block, const std::string &prefix,
              const std::vector<Range> &in) const;
  std::vector<Range> allLayers() const { return {{0, model.layers}}; }

  void addAttention(AttentionOptions options) const;
  void addMlp(const std::vector<Range> &in, bool bias = false) const;
  /// The router and `model.experts` experts.
  void addExperts(const std::vector<Range> &in) const;
  void addHead() const;

private:
  const Config &config;
  Model &model;
};

/// The layers whose entry in `flags` equals `wanted`.
std::vector<Range> layersWhere(const std::vector<bool> &flags, bool wanted);

/// Reads a head count that must divide `width`.
int64_t headsDividing(const Config &config, std::string_view key,
                      int64_t width);

} // namespace reshard::importer

#endif // RESHARD_DIALECT_IMPORT_MODELS_DECODER_H
