// The architectures. Each fills a Model from its config.

#ifndef RESHARD_DIALECT_IMPORT_MODELS_ARCHITECTURES_H
#define RESHARD_DIALECT_IMPORT_MODELS_ARCHITECTURES_H

#include "dialect/import/Config.h"
#include "dialect/import/Model.h"

namespace reshard::importer {

void describeDeepSeek(const Config &config, Model &model);
void describeGpt2(const Config &config, Model &model);
void describeLlama(const Config &config, Model &model);
void describeMistral(const Config &config, Model &model);
void describeMixtral(const Config &config, Model &model);
void describeQwen2(const Config &config, Model &model);
void describeQwen3(const Config &config, Model &model);
void describeQwen3Moe(const Config &config, Model &model);
void describeQwenVl(const Config &config, Model &model);

} // namespace reshard::importer

#endif // RESHARD_DIALECT_IMPORT_MODELS_ARCHITECTURES_H
