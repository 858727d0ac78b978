// Configs: the real ones, the ways people save them, and bad ones.

#include "test/import/Inspect.h"

#include <gmock/gmock.h>

#include <filesystem>

namespace reshard::test {
namespace {

using testing::HasSubstr;

int64_t parameters(const Layouts &layouts) {
  int64_t count = 0;
  for (const Tensor &tensor : layouts.tensors)
    for (Range layers : tensor.layers)
      count += layers.size() * tensor.bounds().layerVolume();
  return count;
}

TEST(Model, EveryRealConfigHasItsParameterCount) {
  const std::map<std::string, int64_t> counts = {
      {"DeepSeek-V3", 671'026'419'200},
      {"Kimi-K2", 1'026'408'232'448},
      {"Llama-3.1-405B", 405'853'388'800},
      {"Llama-3.1-70B", 70'553'706'496},
      {"Llama-3.1-8B", 8'030'261'248},
      {"Llama-3.2-1B", 1'235'814'400},
      {"Mistral-7B", 7'241'732'096},
      {"Mixtral-8x7B", 46'702'792'704},
      {"Qwen2.5-0.5B", 494'032'768},
      {"Qwen2.5-72B", 72'706'203'648},
      {"Qwen2.5-7B", 7'615'616'512},
      {"Qwen2.5-VL-7B", 8'292'166'656},
      {"Qwen3-0.6B", 596'049'920},
      {"Qwen3-235B-A22B", 235'093'634'560},
      {"Qwen3-30B-A3B", 30'532'122'624},
      {"Qwen3-32B", 32'762'123'264},
      {"Qwen3-4B", 4'022'468'096},
      {"SmolLM2-135M", 134'515'008},
      {"gpt2", 124'439'808}};
  size_t seen = 0;
  for (const auto &file : std::filesystem::directory_iterator("test/models")) {
    if (file.path().extension() != ".json")
      continue;
    std::string name = file.path().stem();
    EXPECT_EQ(parameters(import(realConfig(name), "megatron", "vllm")),
              counts.at(name))
        << name;
    ++seen;
  }
  EXPECT_EQ(seen, counts.size());
}

TEST(Model, EveryFamilyFitsEveryLayoutOnEitherSide) {
  for (const char *type : {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe",
                           "mixtral", "deepseek_v3", "gpt2", "qwen2_5_vl"})
    for (const char *tie :
         {R"("tie_word_embeddings": true)", R"("tie_word_embeddings": false)"})
      for (const char *layout :
           {"hf", "fsdp2:dp=3,replicas=2", "fsdp2:dp=5,experts=split",
            "megatron:tp=4,vocab=12", "megatron:tp=2,pp=2,vpp=2,spec=local",
            "megatron:pp=3,first=2,last=1,cp=2", "vllm:tp=4",
            "vllm:tp=2,pp=3,dp=2", "sglang:tp=2"})
        EXPECT_EQ(firstFault(import(tinyConfig(type, tie), layout, layout)), "")
            << type << ' ' << tie << ' ' << layout;
}

TEST(Model, ReadsConfigsAsPeopleSaveThem) {
  std::string plain = tinyConfig("qwen3_moe");
  for (const std::string &config :
       {"\xEF\xBB\xBF" + plain + "\r\n",
        tinyConfig("qwen3_moe",
                   R"("num_local_experts": null, "num_experts": 4)"),
        tinyConfig("qwen3_moe", R"("dtype": null, "torch_dtype": "bfloat16")"),
        tinyConfig("qwen3_moe", R"("torch_dtype": "float32")"),
        tinyConfig("qwen3_moe", R"("head_dim": null, "mlp_only_layers": null)"),
        tinyConfig("qwen3_moe", R"("hidden_size": 8.0, "note": "\"[NaN\\")"),
        tinyConfig("qwen3_moe", R"("limits": [NaN, -Infinity, Infinity])"),
        tinyConfig("qwen3_moe", R"("model_type": null,
                                   "architectures": ["Qwen3MoeForCausalLM"])")}) {
    Layouts layouts = import(config, "hf", "hf");
    EXPECT_EQ(parameters(layouts), 2'680) << config;
    EXPECT_EQ(layouts.buffers.front().dtype, DType::BF16) << config;
  }
}

TEST(Model, SparseAndDenseLayersMayAlternate) {
  Layouts layouts = import(tinyConfig("qwen3_moe", R"("num_hidden_layers": 6,
                 "decoder_sparse_step": 2, "mlp_only_layers": [3])"),
                           "megatron:pp=2", "vllm:pp=4");
  EXPECT_EQ(firstFault(layouts), "");
  for (int layer = 0; layer < 3; ++layer) {
    std::string prefix = "decoder.layers." + std::to_string(layer);
    auto has = [&](Rank rank, const char *name) {
      return describe(layouts, Side::Train, rank, prefix + name) != "absent";
    };
    EXPECT_EQ(has(0, ".mlp.router.weight"), layer == 1);
    EXPECT_EQ(has(1, ".pre_mlp_layernorm.weight"), layer == 2);
    EXPECT_EQ(has(1, ".mlp.linear_fc1.layer_norm_weight"), layer != 2);
  }
}

TEST(Model, ACriticHasAValueHeadInPlaceOfTheTiedOne) {
  Layouts layouts = import(tinyConfig("qwen2", R"("tie_word_embeddings": true,
      "architectures": ["Qwen2ForTokenClassification"], "id2label": {"0": "v"})"),
                           "megatron:tp=2,pp=2", "hf");
  EXPECT_EQ(firstFault(layouts), "");
  EXPECT_EQ(describe(layouts, Side::Train, 3, "output_layer.weight"),
            "bfloat16 [1,8] score[0:1]");
  EXPECT_EQ(describe(layouts, Side::Rollout, 0, "score.bias"),
            "bfloat16 [1] score[0:1]");
}

TEST(Model, RefusesBadConfigs) {
  const std::pair<std::string, const char *> cases[] = {
      {"", "the config is empty"},
      {"{", "config is not valid JSON"},
      {"[1]", "expected a JSON object"},
      {std::string("\xFF\xFE{\0", 4), "is UTF-16; save it as UTF-8"},
      {std::string(100'000, '['), "nested more than 64 levels"},
      {"{}", "model_type is missing"},
      {tinyConfig("gemma3"), "no preset for the architecture 'gemma3'"},
      {tinyConfig("gemma3"), "reshard.layout_of and reshard.trace_layout"},
      {tinyConfig("llama", R"("hidden_size": null)"), "hidden_size is missing"},
      {tinyConfig("llama", R"("hidden_size": "8")"),
       R"(is '"8"'; expected an)"},
      {tinyConfig("llama", R"("hidden_size": 8.5)"), "is '8.5'"},
      {tinyConfig("llama", R"("hidden_size": NaN)"), "hidden_size is"},
      {tinyConfig("llama", R"("vocab_size": 1e30)"), "from 1 to 1073741824"},
      {tinyConfig("llama", R"("num_hidden_layers": 0)"), "from 1 to 4096"},
      {tinyConfig("llama", R"("num_key_value_heads": 3)"), "a divisor of 4"},
      {tinyConfig("llama", R"("tie_word_embeddings": "no")"), "true or false"},
      {tinyConfig("llama", R"("dtype": "int8")"), "bfloat16 or float16"},
      {tinyConfig("llama", R"("hidden_size": 1073741824,
                              "vocab_size": 1073741824)"),
       "at most 70368744177664 elements"},
      {tinyConfig("qwen2_5_vl", R"("text_config": {})"),
       "text_config.num_hidden_layers is missing"}};
  for (const auto &[config, message] : cases)
    EXPECT_THAT(refusal(config, "hf"), HasSubstr(message));
}

} // namespace
} // namespace reshard::test
