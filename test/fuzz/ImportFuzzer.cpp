// An input is a train layout, a rollout layout and a config, one to a line. A
// layout that starts with a brace is the text of a saved one.

#include "dialect/import/Text.h"
#include "test/fuzz/Seeds.h"
#include "test/import/Inspect.h"

#include <iostream>
#include <sys/mman.h>
#include <unistd.h>

using namespace reshard;
using namespace reshard::test;

namespace {

std::string oneLine(std::string text) {
  std::erase_if(text, [](char c) { return c == ' ' || c == '\n'; });
  return text;
}

/// Only files in this process's memory are ever named.
std::string layoutOf(std::string_view line, int file) {
  if (line.starts_with("file:"))
    return "";
  if (!line.starts_with('{'))
    return std::string(line);
  if (ftruncate(file, 0) != 0 || pwrite(file, line.data(), line.size(), 0) < 0)
    std::abort();
  return concat("file:/proc/self/fd/", file);
}

bool isSmall(const Layouts &layouts) {
  int64_t elements = 0;
  for (const Buffer &buffer : layouts.buffers)
    elements += buffer.members() * (buffer.elements() + 16) *
                std::ssize(layouts.rankSets[buffer.ranks]);
  return elements < 20'000;
}

} // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int *, char ***) {
  for (const char *type : {"llama", "qwen2", "qwen3_moe", "mixtral",
                           "deepseek_v3", "gpt2", "qwen2_5_vl"})
    for (const char *layouts :
         {"fsdp2:dp=3,tp=1,experts=split,lora=2,lora_alpha=4\nvllm:tp=2,pp=2",
          "megatron:tp=2,pp=2,vpp=2,dp=1,ep=1,etp=2,vocab=10\nsglang:tp=2,ep=1",
          "megatron:pp=2,first=1,source=master,bucket=99\nvllm:quant=fp8,dp=1",
          "paddle:pp=2,fuse=qkv,names=pipeline,order=pp-tp\nhf:ranks=3-3"})
      addSeed(concat(layouts, '\n', oneLine(tinyConfig(type))));
  std::string saved = oneLine(readFile("test/import/layout.json"));
  addSeed(concat("hf\n", saved, '\n', oneLine(tinyConfig("qwen3_moe"))));
  addSeed(concat(saved, '\n', saved, '\n'));
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  static const int files[] = {memfd_create("train", 0),
                              memfd_create("rollout", 0)};
  std::vector<std::string_view> lines = importer::split({data, size}, '\n');
  if (lines.size() != 3)
    return -1;
  try {
    Layouts layouts =
        import(std::string(lines[2]), layoutOf(lines[0], files[0]),
               layoutOf(lines[1], files[1]),
               size % 2 == 0 ? Placement::Colocated : Placement::Separate);
    // A saved layout may have gaps, which the checker reports. A preset may
    // not.
    if (lines[0].starts_with('{') || lines[1].starts_with('{') ||
        !isSmall(layouts))
      return 0;
    if (std::string fault = firstFault(layouts); !fault.empty()) {
      std::cerr << fault << '\n';
      std::abort();
    }
  } catch (const Error &) {
    return 0;
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)
