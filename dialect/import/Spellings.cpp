#include "dialect/import/Spellings.h"

#include "dialect/import/Text.h"

#include <algorithm>
#include <cctype>

namespace reshard {
namespace {

struct Synonyms {
  Vocabulary vocabulary;
  std::string_view word;
  /// With spaces between them.
  std::string_view others;
};

using enum Vocabulary;

constexpr Synonyms synonyms[] = {
    {Framework, "hf", "huggingface transformers"},
    {Framework, "megatron", "megatron_core megatron_lm mcore"},
    {Framework, "paddle", "paddlepaddle paddlenlp"},
    {Key, "tp",
     "tp_size tensor_parallel tensor_parallel_size tensor_parallel_degree "
     "tensor_model_parallel_size"},
    {Key, "pp",
     "pp_size pipeline_parallel pipeline_parallel_size "
     "pipeline_parallel_degree pipeline_model_parallel_size"},
    {Key, "dp",
     "dp_size dp_shard data_parallel data_parallel_size "
     "data_parallel_shard_degree fsdp_size"},
    {Key, "ep",
     "ep_size expert_parallel expert_parallel_size expert_parallel_degree "
     "expert_model_parallel_size"},
    {Key, "etp", "etp_size expert_tensor_parallel_size"},
    {Key, "cp",
     "cp_size context_parallel context_parallel_size context_parallel_degree"},
    {Key, "vpp", "vpp_size virtual_pipeline_model_parallel_size"},
    {Key, "first",
     "num_layers_in_first_pipeline_stage decoder_first_pipeline_num_layers"},
    {Key, "last",
     "num_layers_in_last_pipeline_stage decoder_last_pipeline_num_layers"},
    {Key, "replicas",
     "replica num_replicas dp_replicate data_parallel_replicate_degree"},
    {Key, "dtype", "torch_dtype params_dtype"},
    {Key, "expert_placement", "expert_placement_strategy"},
    {Key, "dense_tp", "moe_dense_tp_size"},
    {Key, "vocab", "padded_vocab_size"},
    {Key, "quant", "quantization quantisation"},
    {Key, "lora", "lora_r lora_rank"},
    {Key, "lora_targets", "target_modules lora_target_modules"},
    {Value, "float16", "half torch.half"},
    {Value, "float32", "float torch.float"},
    {Value, "none", "null"},
    {FlagValue, "colocated", "colocate collocated co_located"},
    {FlagValue, "separate", "separated disaggregated"},
    {FlagValue, "cuda", "gpu"},
    {FlagValue, "grads", "grad gradients"},
    {FlagValue, "optimizer", "optim optimiser"},
    {FlagValue, "weights", "weight param params parameters"},
    {FlagValue, "none", "false"},
};

} // namespace

std::string respell(Vocabulary vocabulary, std::string_view word) {
  std::string lower(word);
  for (char &c : lower)
    c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  // Keys come pasted from command lines too, as --tensor-parallel-size.
  if (vocabulary == Key && lower.starts_with("--"))
    lower.erase(0, 2);
  std::string joined = lower;
  std::ranges::replace(joined, '-', '_');
  for (const Synonyms &entry : synonyms)
    if (entry.vocabulary == vocabulary &&
        std::ranges::count(importer::split(entry.others, ' '), joined) != 0)
      return std::string(entry.word);
  return vocabulary == Key ? joined : lower;
}

} // namespace reshard
