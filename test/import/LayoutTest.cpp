// Each framework's rules, as contents of local tensors worked out by hand.

#include "test/import/Inspect.h"

#include "runtime/plan/Error.h"

#include <gmock/gmock.h>

namespace reshard::test {
namespace {

using testing::EndsWith;
using testing::HasSubstr;

struct ExpectedBuffer {
  const char *layout;
  Rank rank;
  const char *name;
  const char *contents;
  int32_t chunk = 0;
};

void expectBuffers(Side side, const std::string &config,
                   std::initializer_list<ExpectedBuffer> buffers) {
  for (auto [layout, rank, name, contents, chunk] : buffers) {
    Layouts layouts = side == Side::Train ? import(config, layout, "hf")
                                          : import(config, "hf", layout);
    EXPECT_EQ(describe(layouts, side, rank, name, chunk), contents)
        << layout << " rank " << rank << ' ' << name;
    EXPECT_EQ(firstFault(layouts), "") << layout;
  }
}

int64_t stateBytes(const Layouts &layouts, StateKind kind, Rank rank) {
  for (const TrainState &state : layouts.states)
    if (state.kind == kind && contains(layouts.rankSets[state.ranks], rank))
      return state.bytes;
  return 0;
}

constexpr const char *tied = R"("tie_word_embeddings": true)";

// The tables read best with one buffer to two lines.
// clang-format off

TEST(Layout, Fsdp2) {
  const char *embedding = "model.embed_tokens.weight";
  expectBuffers(Side::Train, tinyConfig("llama", R"("vocab_size": 5)"), {
      {"fsdp2:dp=4", 2, embedding, "bfloat16 [1,8] embed_tokens[4:5]"},
      {"fsdp2:dp=4", 3, embedding, "bfloat16 [0,8]"},
      {"fsdp2:dp=2,replicas=2,dtype=fp32", 2, embedding, "float32 [3,8] embed_tokens[0:3]"},
      {"fsdp2:dp=2,ranks=5+3", 3, embedding, "bfloat16 [2,8] embed_tokens[3:5]"}});
  expectBuffers(Side::Train, tinyConfig("llama", R"("vocab_size": 6)"), {
      {"fsdp2:dp=2,tp=2", 1, embedding, "bfloat16 [2,8] embed_tokens[3:5]"},
      {"fsdp2:dp=2,tp=2", 2, embedding, "bfloat16 [1,8] embed_tokens[2:3]"},
      {"fsdp2:dp=2,tp=2,order=dp-tp", 1, embedding, "bfloat16 [1,8] embed_tokens[2:3]"},
      {"fsdp2:dp=2,tp=2", 1, "model.layers.0.mlp.down_proj.weight",
       "bfloat16 [4,4] down_proj[0:4,4:8]"}});
  expectBuffers(Side::Train, tinyConfig("mixtral"), {
      {"fsdp2:dp=2", 1, "model.layers.0.mlp.experts.gate_up_proj",
       "bfloat16 [2,16,8] w1<2:4>[0:8] w3<2:4>[0:8]"},
      {"fsdp2:dp=5", 4, "model.layers.0.mlp.experts.down_proj", "bfloat16 [0,8,8]"},
      {"fsdp2:dp=2,experts=split", 1, "model.layers.0.block_sparse_moe.experts.3.w3.weight",
       "bfloat16 [4,8] w3<3:4>[4:8]"}});
  expectBuffers(Side::Train, tinyConfig("deepseek_v3"), {
      {"fsdp2:dp=2", 1, "model.layers.1.mlp.gate.e_score_correction_bias",
       "float32 [4] gate@1[0:4]"}});
}

TEST(Layout, Megatron) {
  const char *qkv = "decoder.layers.0.self_attention.linear_qkv.weight";
  const char *norm = "decoder.layers.0.input_layernorm.weight";
  expectBuffers(Side::Train, tinyConfig("llama", R"("num_hidden_layers": 8)"), {
      {"megatron", 0, qkv,
       "bfloat16 [16,8] q_proj[0:4] k_proj[0:2] v_proj[0:2] q_proj[4:8] k_proj[2:4] v_proj[2:4]"},
      {"megatron:tp=2", 1, "decoder.layers.0.mlp.linear_fc1.weight",
       "bfloat16 [8,8] gate_proj[4:8] up_proj[4:8]"},
      {"megatron:tp=2", 1, "output_layer.weight", "bfloat16 [128,8]"},
      {"megatron:pp=2,vpp=2,spec=local", 0, norm, "bfloat16 [8] input_layernorm@4[0:8]", 1},
      {"megatron:pp=2,vpp=2,spec=local", 1, norm, "bfloat16 [8] input_layernorm@2[0:8]"},
      {"megatron:pp=4,first=1,last=3,spec=local", 2, norm, "bfloat16 [8] input_layernorm@3[0:8]"},
      {"megatron:pp=2,cp=2,spec=local", 1, norm, "bfloat16 [8] input_layernorm[0:8]"}});
  expectBuffers(Side::Train, tinyConfig("llama", R"("num_key_value_heads": 1)"), {
      {"megatron:tp=4", 2, qkv, "bfloat16 [3,8] q_proj[6:8] k_proj[0:1]"}});
  expectBuffers(Side::Train, tinyConfig("llama", tied), {
      {"megatron", 0, "output_layer.weight", "absent"},
      {"megatron:pp=2,vocab=10", 1, "output_layer.weight", "bfloat16 [10,8] embed_tokens[0:10]"}});
  expectBuffers(Side::Train, tinyConfig("deepseek_v3"), {
      {"megatron:tp=2,dp=2,ep=2", 3, "decoder.layers.1.mlp.experts.linear_fc1.weight1",
       "bfloat16 [4,8] gate_proj@1<3:4>[2:4] up_proj@1<3:4>[2:4]"},
      {"megatron:tp=2,dp=2,ep=4,etp=1,experts=sequential", 1,
       "decoder.layers.1.mlp.experts.local_experts.0.linear_fc2.weight",
       "bfloat16 [8,4] down_proj@1<1:2>[0:8]"},
      {"megatron:tp=2", 1, "decoder.layers.0.self_attention.linear_q_down_proj.weight",
       "bfloat16 [4,8] q_a_proj[0:4]"},
      {"megatron:tp=2", 1, "decoder.layers.0.self_attention.linear_kv_up_proj.layer_norm_weight",
       "bfloat16 [2] kv_a_layernorm[0:2]"}});
}

TEST(Layout, MegatronMasterShards) {
  // The head comes first in the flat buffer. Alone in a bucket, its 80 elements are padded to
  // 384 for 3 ranks, and to 128 for 32.
  std::string config = tinyConfig("llama", R"("num_hidden_layers": 1)");
  const char *halves = "megatron:dp=2,vocab=10,source=master";
  expectBuffers(Side::Train, config, {
      {halves, 0, "output_layer.weight", "float32 [80] lm_head[0:10]"},
      {halves, 1, "output_layer.weight", "absent"},
      {"megatron:dp=3,vocab=10,source=master,bucket=1", 1, "output_layer.weight", "absent"},
      {"megatron:dp=32,vocab=10,source=master,bucket=1", 3, "output_layer.weight",
       "float32 [4] lm_head[1:2,4:8]"}});
  for (const char *type : {"qwen2", "deepseek_v3", "gpt2"})
    for (const char *keys : {"dp=7", "tp=2,pp=2,vpp=2,dp=3,bucket=100", "dp=5,cp=2,replicas=2"})
      EXPECT_EQ(firstFault(import(tinyConfig(type, tied), concat("megatron:source=master,", keys),
                                  "hf")), "") << type << ' ' << keys;
}

TEST(Layout, Vllm) {
  expectBuffers(Side::Rollout, tinyConfig("llama", concat(tied, R"(, "vocab_size": 130)")), {
      {"vllm:tp=2", 1, "model.embed_tokens.weight",
       "bfloat16 [96,8] embed_tokens[96:130] zeros(496)"},
      {"vllm:tp=4", 1, "model.layers.0.self_attn.qkv_proj.weight",
       "bfloat16 [6,8] q_proj[2:4] k_proj[0:2] v_proj[0:2]"},
      {"vllm:pp=3", 1, "model.layers.2.input_layernorm.weight",
       "bfloat16 [8] input_layernorm@2[0:8]"},
      {"vllm:pp=3", 1, "model.embed_tokens.weight", "absent"},
      {"vllm:pp=3", 2, "model.embed_tokens.weight",
       "bfloat16 [192,8] embed_tokens[0:130] zeros(496)"}});
  expectBuffers(Side::Rollout, tinyConfig("mixtral"), {
      {"vllm:pp=2", 0, "model.norm.weight", "bfloat16 [8] norm[0:8]"},
      {"vllm:pp=2,ends=used", 0, "model.norm.weight", "absent"},
      {"vllm:pp=2,ends=used", 1, "model.embed_tokens.weight", "absent"}});
  expectBuffers(Side::Rollout, tinyConfig("deepseek_v3", R"("n_routed_experts": 5)"), {
      {"vllm:tp=2,dp=2,experts=flat", 3, "model.layers.1.mlp.experts.w2_weight",
       "bfloat16 [5,8,1] down_proj@1<0:5>[0:8,3:4]"},
      {"vllm:tp=2,dp=2,ep=4,experts=routed", 1, "model.layers.1.mlp.experts.routed_experts.w13_weight",
       "bfloat16 [1,8,8] gate_proj@1<2:3>[0:4] up_proj@1<2:3>[0:4]"},
      {"vllm:tp=2", 1, "model.layers.0.self_attn.fused_qkv_a_proj.weight",
       "bfloat16 [8,8] q_a_proj[0:4] kv_a_proj_with_mqa[0:4]"}});
}

TEST(Layout, Sglang) {
  expectBuffers(Side::Rollout, tinyConfig("deepseek_v3"), {
      {"sglang:tp=4,dp=2,ep=2", 3, "model.layers.0.self_attn.o_proj.weight",
       "bfloat16 [8,6] o_proj[0:8,6:12]"},
      {"sglang:tp=4,dp=2,ep=2", 2, "model.layers.1.mlp.experts.w2_weight",
       "bfloat16 [2,8,2] down_proj@1<2:4>[0:8,0:2]"},
      {"sglang:pp=3", 2, "model.layers.2.self_attn.fused_qkv_a_proj_with_mqa.weight",
       "bfloat16 [8,8] q_a_proj@2[0:4] kv_a_proj_with_mqa@2[0:4]"}});
  expectBuffers(Side::Rollout, tinyConfig("qwen3", tied), {
      {"sglang", 0, "lm_head.weight", "absent"},
      {"sglang:pp=2", 1, "lm_head.weight", "bfloat16 [64,8] embed_tokens[0:10] zeros(432)"}});
}

TEST(Layout, Paddle) {
  expectBuffers(Side::Train, tinyConfig("llama"), {
      {"paddle:tp=2", 1, "llama.layers.0.self_attn.k_proj.weight", "bfloat16 [8,2] k_proj[2:4]T"},
      {"paddle:tp=4", 1, "llama.layers.0.self_attn.k_proj.weight", "bfloat16 [8,4] k_proj[0:4]T"},
      {"paddle:tp=4", 1, "lm_head.weight", "bfloat16 [8,10] lm_head[0:10]T"},
      {"paddle:tp=2,fuse=qkv+ffn", 1, "llama.layers.0.self_attn.qkv_proj.weight",
       "bfloat16 [8,8] q_proj[4:8]T k_proj[2:4]T v_proj[2:4]T"},
      {"paddle:tp=2,fuse=ffn", 1, "llama.layers.0.mlp.gate_up_fused_proj.weight",
       "bfloat16 [8,8] gate_proj[4:8]T up_proj[4:8]T"},
      {"paddle:pp=2,sharding=2,names=pipeline", 2, "3.input_layernorm.weight",
       "bfloat16 [8] input_layernorm@2[0:8]"},
      {"paddle:pp=2,names=pipeline", 1, "5.norm.weight", "bfloat16 [8] norm[0:8]"},
      {"paddle:pp=2,vpp=2,names=pipeline", 0, "3.0.input_layernorm.weight",
       "bfloat16 [8] input_layernorm@2[0:8]"},
      {"paddle:pp=3", 1, "llama.layers.2.input_layernorm.weight",
       "bfloat16 [8] input_layernorm@2[0:8]"}});
  expectBuffers(Side::Rollout, tinyConfig("qwen2", tied), {
      {"paddle:pp=2,tp=2,names=pipeline", 3, "shared_layers.qwen2_shared_weight.weight",
       "bfloat16 [5,8] embed_tokens[5:10]"}});
}

TEST(Layout, Fp8ScalesAreCutAndFusedLikeTheirWeights) {
  expectBuffers(Side::Rollout, tinyConfig("deepseek_v3", R"("num_hidden_layers": 2,
      "intermediate_size": 512, "moe_intermediate_size": 256, "q_lora_rank": 128,
      "kv_lora_rank": 130, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64)"), {
      {"vllm:tp=2,quant=fp8", 1, "model.layers.0.mlp.gate_up_proj.weight_scale_inv",
       "float32 [4,1] gate_proj[2:4] up_proj[2:4]"},
      {"vllm:quant=fp8", 0, "model.layers.0.self_attn.fused_qkv_a_proj.weight_scale_inv",
       "float32 [3,1] q_a_proj[0:1] kv_a_proj_with_mqa[0:2]"},
      {"sglang:tp=2,quant=fp8", 1, "model.layers.1.mlp.experts.w2_weight_scale_inv",
       "float32 [4,1,1] down_proj@1<0:4>[0:1,1:2]"},
      {"sglang:tp=2,quant=fp8", 1, "model.layers.0.mlp.down_proj.weight",
       "float8_e4m3fn [8,256] down_proj[0:8,256:512]"},
      {"vllm:quant=fp8", 0, "model.layers.1.mlp.gate.weight", "bfloat16 [4,8] gate@1[0:4]"}});
}

TEST(Layout, TheConfigOrTheKeyPicksTheEncoding) {
  auto config = [](const char *stated) {
    return tinyConfig("llama", concat(R"("intermediate_size": 256, "head_dim": 64,
        "num_hidden_layers": 1, "num_key_value_heads": 4, "quantization_config": {)", stated, '}'));
  };
  const char *inverse = "model.layers.0.mlp.down_proj.weight_scale_inv";
  const char *scale = "model.layers.0.mlp.down_proj.weight_scale";
  std::string ue8m0 = config(R"("quant_method": "fp8", "weight_block_size": [4, 64],
                                "scale_fmt": "ue8m0")");
  expectBuffers(Side::Rollout, ue8m0, {
      {"vllm:tp=2,quant=fp8", 1, inverse, "float32 [2,2] down_proj[0:2,2:4]"},
      {"vllm:tp=2,quant=fp8_per_block", 1, inverse, "float32 [1,1] down_proj[0:1,1:2]"},
      {"vllm:tp=4,quant=fp8_per_channel", 3, scale, "float32 [8,1] down_proj[0:8]"},
      {"vllm:tp=2,quant=mxfp8", 1, scale, "uint8 [8,4] down_proj[0:8,4:8]"},
      {"sglang:tp=2,quant=mxfp8", 1, inverse, "uint8 [8,4] down_proj[0:8,4:8]"},
      {"vllm", 0, inverse, "absent"}});
  EXPECT_EQ(import(ue8m0, "hf", "vllm:quant=fp8").tensors.back().encoding.scale,
            ScaleType::PowerOfTwo);
  const std::array<const char *, 2> refused[] = {
      {R"("quant_method": "awq")", "awq has 4-bit weights"},
      {R"("quant_method": "modelopt", "quant_algo": "NVFP4")", "NVFP4 has 4-bit weights"},
      {R"("quant_method": "compressed-tensors", "config_groups": {"a": {"weights":
          {"num_bits": 4, "type": "int"}}})", "int4 has 4-bit weights"},
      {R"("quant_method": "fp8")", "one FP8 scale for each tensor"},
      {R"("quant_method": "fp8", "weight_block_size": [96, 96])", "an edge of 96"},
      {R"("quant_method": "fp8", "scale_fmt": "ue5m3")", "float or ue8m0"},
      {R"("quant_method": "smooth")", "no preset has the config's quantisation, 'smooth'"}};
  for (auto [stated, message] : refused)
    EXPECT_THAT(refusal(config(stated), "hf", "vllm:quant=auto"), HasSubstr(message));
  EXPECT_THAT(refusal(ue8m0, "hf", "vllm:quant=mxfp4"), HasSubstr("mxfp4 has 4-bit weights"));
}

TEST(Layout, ListedLayers) {
  const char *norm = "decoder.layers.0.input_layernorm.weight";
  const char *uneven = "megatron:spec=local,pp=2,vpp=2,layers=1+2+2+1";
  const char *bare = "megatron:spec=local,pp=3,layers=0+6+0";
  std::string config = tinyConfig("llama", R"("num_hidden_layers": 6)");
  expectBuffers(Side::Train, config, {
      {uneven, 1, norm, "bfloat16 [8] input_layernorm@1[0:8]"},
      {uneven, 0, norm, "bfloat16 [8] input_layernorm@3[0:8]", 1},
      {uneven, 1, norm, "bfloat16 [8] input_layernorm@5[0:8]", 1},
      {bare, 1, "embedding.word_embeddings.weight", "absent"},
      {bare, 1, "decoder.final_layernorm.weight", "absent"},
      {bare, 2, "decoder.final_layernorm.weight", "bfloat16 [8] norm[0:8]"}});
  const char *second = "model.layers.1.input_layernorm.weight";
  expectBuffers(Side::Rollout, config, {
      {"vllm:pp=2,layers=1+5", 0, second, "absent"},
      {"vllm:pp=2,layers=1+5", 1, second, "bfloat16 [8] input_layernorm@1[0:8]"},
      {"sglang:pp=2,layers=1+5", 1, second, "bfloat16 [8] input_layernorm@1[0:8]"}});
}

TEST(Layout, RoundRobinExperts) {
  expectBuffers(Side::Rollout, tinyConfig("mixtral"), {
      {"vllm:tp=2,ep=2,expert_placement=round_robin", 1,
       "model.layers.0.block_sparse_moe.experts.routed_experts.w2_weight",
       "bfloat16 [2,8,8] w2<1:2>[0:8] w2<3:4>[0:8]"}});
}

TEST(Layout, SglangPadsTheTowersMlp) {
  expectBuffers(Side::Rollout, tinyConfig("qwen2_5_vl", R"("vision_config": {"depth": 1,
      "hidden_size": 2, "intermediate_size": 5, "num_heads": 2, "out_hidden_size": 8})"), {
      {"sglang:tp=2", 1, "visual.blocks.0.mlp.gate_up_proj.weight",
       "bfloat16 [8,2] gate_proj[4:5] zeros(6) up_proj[4:5] zeros(6)"},
      {"sglang", 0, "visual.blocks.0.mlp.gate_up_proj.bias",
       "bfloat16 [16] gate_proj[0:5] zeros(3) up_proj[0:5] zeros(3)"},
      {"sglang:tp=2", 1, "visual.blocks.0.mlp.down_proj.weight",
       "bfloat16 [2,4] down_proj[0:2,4:5] zeros(3) zeros(3)"}});
}

TEST(Layout, SglangKeepsMlpsWhole) {
  const char *dense = "model.layers.0.mlp.down_proj.weight";
  const char *shared = "model.layers.1.mlp.shared_experts.down_proj.weight";
  expectBuffers(Side::Rollout, tinyConfig("deepseek_v3"), {
      {"sglang:tp=2,dp=2", 1, dense, "bfloat16 [8,4] down_proj[0:8,4:8]"},
      {"sglang:tp=2,dense_tp=1", 1, dense, "bfloat16 [8,8] down_proj[0:8]"},
      {"sglang:tp=2,dense_tp=1", 1, shared, "bfloat16 [8,4] down_proj@1[0:8]"},
      {"sglang:tp=2,shared_tp=1", 1, dense, "bfloat16 [8,4] down_proj[0:8,4:8]"},
      {"sglang:tp=2,dense_tp=1,shared_tp=2", 1, shared, "bfloat16 [8,2] down_proj@1[0:8,2:4]"}});
  Layouts wide = import(realConfig("DeepSeek-V3"), "hf", "sglang:tp=32,dp=32,ep=32,quant=fp8");
  EXPECT_EQ(describe(wide, Side::Rollout, 31, concat(dense, "_scale_inv")),
            "float32 [56,144] down_proj[0:56]");
  EXPECT_THAT(refusal(realConfig("DeepSeek-V3"), "hf", "sglang:tp=32,ep=32,quant=fp8"),
              HasSubstr("dense_tp=1 leaves it whole"));
}

TEST(Layout, MegatronHasOneAdapterForAFusedLayer) {
  const char *peft = "megatron:tp=2,lora=2,lora_alpha=4";
  const char *bridge = "megatron:tp=2,lora=2,lora_alpha=4,lora_style=bridge";
  expectBuffers(Side::Train, tinyConfig("llama"), {
      {peft, 1, "decoder.layers.0.mlp.linear_fc1.lora_A.default.weight",
       "float32 [2,8] lora_A[0:2] lora_A[0:2]"},
      {peft, 1, "decoder.layers.0.self_attention.linear_qkv.lora_B.default.weight",
       "float32 [8,2] lora_B[4:8] lora_B[2:4] lora_B[2:4]"},
      {peft, 1, "decoder.layers.0.mlp.linear_fc2.lora_A.default.weight",
       "float32 [2,4] lora_A[0:2,4:8]"},
      {peft, 1, "decoder.layers.0.mlp.linear_fc2.lora_B.default.weight",
       "float32 [8,2] lora_B[0:8]"},
      {bridge, 1, "decoder.layers.0.mlp.linear_fc1.adapter.linear_in.weight",
       "bfloat16 [1,8] lora_A[1:2] lora_A[1:2]"},
      {bridge, 1, "decoder.layers.0.mlp.linear_fc2.adapter.linear_out.weight",
       "bfloat16 [4,2] lora_B[4:8]"}});
  EXPECT_THAT(refusal(tinyConfig("llama"), concat(peft, ",lora_targets=q_proj"), "hf"),
              EndsWith("write linear_qkv"));
}

TEST(Layout, LoraFactorsAreCutLikeTheirWeight) {
  const char *layout = "fsdp2:dp=2,tp=2,lora=3,lora_alpha=6,lora_targets=q_proj";
  expectBuffers(Side::Train, tinyConfig("qwen2"), {
      {layout, 3, "model.layers.0.self_attn.q_proj.base_layer.bias", "bfloat16 [2] q_proj[6:8]"},
      {layout, 3, "model.layers.0.self_attn.q_proj.lora_A.default.weight",
       "float32 [1,8] lora_A[2:3]"},
      {layout, 3, "model.layers.0.self_attn.q_proj.lora_B.default.weight",
       "float32 [2,3] lora_B[6:8]"},
      {layout, 3, "model.layers.0.self_attn.k_proj.weight", "bfloat16 [1,8] k_proj[3:4]"}});
  EXPECT_EQ(import(tinyConfig("qwen2"), layout, "hf").tensors.back().loraScale, 2);
}

TEST(Layout, RefusalsSayWhatWouldWork) {
  const std::array<const char *, 3> cases[] = {
      {"Qwen2.5-0.5B", "vllm:tp=3", "tp=3 does not divide 14 attention heads; try 1 or 2"},
      {"Qwen2.5-0.5B", "vllm:tp=7", "neither a divisor nor a multiple of 2 KV heads; try 1 or 2"},
      {"Qwen2.5-0.5B", "vllm:tp=3,ranks=0-2", "try 1 or 2, without ranks"},
      {"Qwen2.5-0.5B", "vllm:pp=25", "more than the 24 layers; try 21, 22, 23 or 24"},
      {"Qwen2.5-0.5B", "vllm:tp=2,ep=2", "needs experts, and qwen2 has none; try 1"},
      {"Qwen2.5-0.5B", "sglang:tp=2,dp=2", "write replicas=2 for whole copies"},
      {"Qwen2.5-0.5B", "megatron:pp=5", "allow uneven stages); try 2, 3, 4 or 6"},
      {"Qwen2.5-0.5B", "megatron:pp=2,vpp=5", "12 layers on a stage; try 2, 3, 4 or 6"},
      {"Qwen2.5-0.5B", "megatron:vocab=10", "such as 151936"},
      {"Qwen2.5-0.5B", "megatron:source=master", "leave it out here"},
      {"Qwen2.5-0.5B", "hf:lora=2,lora_alpha=2", "leave it out here"},
      {"DeepSeek-V3", "megatron:pp=16,first=3,last=3", "14 other stages; try 2, 16, 30 or 44"},
      {"Qwen3-30B-A3B", "vllm:tp=4,quant=fp8", "cannot hold (ep cuts experts less); try 1 or 2"},
      {"Qwen3-30B-A3B", "vllm:tp=4,ep=2", "neither 1 nor tp x dp=4; try 1 or 4"},
      {"Qwen3-30B-A3B", "megatron:tp=2,dp=6,ep=3", "does not divide 128 experts; try 1 or 2"},
      {"Qwen3-30B-A3B", "megatron:dp=2,pp=2,ep=2,order=ep-pp-dp", "stay with their layers"},
      {"gpt2", "vllm:pp=2,layers=12", "2 counts, one for each of the pp stages"},
      {"gpt2", "vllm:pp=2,layers=6+-6", "joined by '+', such as 1+2+2+1"},
      {"gpt2", "megatron:pp=2,layers=5+5", "add up to the model's 12 layers, not 10"},
      {"gpt2", "megatron:pp=2,layers=6+6,first=6", "leave out first and last"},
      {"gpt2", "sglang:tp=4,dense_tp=2", "expected 1, or tp=4"},
      {"gpt2", "paddle", "rules for llama and qwen2, not for gpt2"},
      {"gpt2", "", "as in vllm:tp=2, or file:PATH"},
      {"gpt2", "vllm:tp", "expected key=value, such as tp=2, but found 'tp'"},
      {"gpt2", "vllm:tp=2,tp=2", "'tp' is given twice; keep one"},
      {"gpt2", "vllm:cp=2", "replicas, dtype, order or ranks"},
      {"gpt2", "vllm:tp=0", "expected an integer from 1 to 1073741824"},
      {"gpt2", "vllm:tp=99999999999999999999", "expected an integer from 1 to 1073741824"},
      {"gpt2", "vllm:dp=16384,replicas=16384", "multiply to at most 16384 ranks"},
      {"gpt2", "vllm:dtype=fp8", "(FP8 is written quant=fp8)"},
      {"gpt2", "vllm:tp=2,order=pp-dp", "a place for tp, whose size is 2"},
      {"gpt2", "vllm:order=tp-tp", "each once, out of tp, pp, dp and replicas"},
      {"gpt2", "vllm:tp=2,ranks=0-2", "expected 2 of them, the product of the sizes, not 3"},
      {"gpt2", "vllm:tp=2,ranks=1+1", "but 1 is repeated"},
      {"gpt2", "vllm:tp=2,ranks=3-2", "such as 0-3+8-11"}};
  for (auto [model, layout, ending] : cases)
    EXPECT_THAT(refusal(realConfig(model), "hf", layout), EndsWith(ending));
}

// clang-format on

TEST(Layout, SeparatePlacementFollowsTheTrainer) {
  auto place = [](const char *rollout) {
    return import(tinyConfig("llama"), "fsdp2:dp=2,ranks=1+4", rollout,
                  Placement::Separate);
  };
  EXPECT_THAT(place("vllm:tp=2").rollout.ranks, testing::ElementsAre(5, 6));
  EXPECT_EQ(place("vllm:tp=2,ranks=2-3").worldSize, 5);
  EXPECT_THROW(place("vllm:tp=2,ranks=0-1"), Error);
}

TEST(Layout, TrainingStateIsWhatTheFrameworkKeeps) {
  constexpr int64_t weights = 1'768;
  auto states = [](const char *layout) {
    Layouts layouts = import(tinyConfig("llama"), layout, "hf");
    return std::array{stateBytes(layouts, StateKind::Grads, 1),
                      stateBytes(layouts, StateKind::Master, 1),
                      stateBytes(layouts, StateKind::Optimizer, 1)};
  };
  using Bytes = std::array<int64_t, 3>;
  EXPECT_EQ(states("fsdp2:dp=2"), (Bytes{weights, 0, 2 * weights}));
  EXPECT_EQ(states("megatron:dp=4,vocab=10"),
            (Bytes{4 * weights, weights, 2 * weights}));
  // Four layers of two factors with 16 elements, in fp32, over two ranks.
  EXPECT_EQ(states("fsdp2:dp=2,lora=2,lora_alpha=1,lora_targets=q_proj"),
            (Bytes{256, 0, 512}));
}

TEST(Layout, ReplicasShareTheirPieces) {
  auto pieces = [](const char *train, const char *rollout) {
    return import(realConfig("Kimi-K2"), train, rollout).pieces.size();
  };
  size_t many = pieces("megatron:tp=2,pp=16,dp=32,ep=64,etp=1,first=3,last=2",
                       "vllm:tp=8,dp=16,ep=128,replicas=8");
  EXPECT_EQ(many, pieces("megatron:tp=2,pp=16,dp=64,ep=64,etp=1,first=3,last=2",
                         "vllm:tp=8,dp=16,ep=128"));
  EXPECT_LT(many, 5'000U);
}

TEST(Layout, RefusesALayoutThatIsTooFine) {
  EXPECT_THAT(refusal(tinyConfig("mixtral", R"("num_hidden_layers": 4096,
                                       "num_local_experts": 16384)"),
                      "megatron:source=master"),
              HasSubstr("too fine"));
}

} // namespace
} // namespace reshard::test
