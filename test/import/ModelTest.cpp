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
            "vllm:tp=2,pp=3,dp=2", "sglang:tp=2,pp=3"})
        EXPECT_EQ(firstFault(import(tinyConfig(type, tie), layout, layout)), "")
            << type << ' ' << tie << ' ' << layout;
}

TEST(Model, SuggestsSizesThatWork) {
  EXPECT_THAT(refusal(realConfig("Qwen2.5-0.5B"), "hf", "vllm:tp=3"),
              HasSubstr("tp=3 does not divide 14 attention heads; try 1 or 2"));
}

} // namespace
} // namespace reshard::test
