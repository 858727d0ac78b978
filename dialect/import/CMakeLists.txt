add_library(ReshardImport STATIC
  Builder.cpp
  Config.cpp
  Grid.cpp
  Import.cpp
  Model.cpp
  Shard.cpp
  Spec.cpp
  frameworks/Engine.cpp
  frameworks/File.cpp
  frameworks/Frameworks.cpp
  frameworks/Lora.cpp
  frameworks/Megatron.cpp
  frameworks/MegatronMaster.cpp
  frameworks/MegatronModules.cpp
  frameworks/Paddle.cpp
  frameworks/Sglang.cpp
  frameworks/Transformers.cpp
  frameworks/Vllm.cpp
  models/Decoder.cpp
  models/DeepSeek.cpp
  models/Gpt2.cpp
  models/Llama.cpp
  models/Mixtral.cpp
  models/Qwen.cpp
  models/QwenVl.cpp)
target_link_libraries(ReshardImport PUBLIC ReshardPlan PRIVATE ReshardLLVM)
