#include "runtime/plan/Codec.h"

#include "runtime/plan/Error.h"
#include "runtime/plan/Plan_generated.h"
#include "runtime/plan/Validate.h"

#include <cstring>

namespace reshard {
namespace {

template <typename Enum> Enum enumerator(int32_t code, Enum last) {
  if (code < 0 || code > static_cast<int32_t>(last))
    refuse("malformed plan: unknown code ", code);
  return static_cast<Enum>(code);
}

std::optional<int64_t> limit(int64_t bytes) {
  return bytes < 0 ? std::nullopt : std::optional(bytes);
}

class Decoder {
  /// Tables may share a vector, so a small file could expand without bound.
  size_t elementsLeft;
  Plan result;
  /// In a rank's part, whether each rank set has that rank.
  std::vector<bool> hasRank;

  void spend(size_t elements) {
    if (elements > elementsLeft)
      refuse("malformed plan: it decodes to more than its own size");
    elementsLeft -= elements;
  }

  /// The verifier only aligns a vector's length field.
  template <typename T>
  static void requireAligned(const flatbuffers::Vector<T> *values) {
    using Element = std::remove_pointer_t<T>;
    if (reinterpret_cast<uintptr_t>(values->Data()) % alignof(Element) != 0 &&
        values->size() != 0)
      refuse("malformed plan: a misaligned vector");
  }

  template <typename T> auto all(const flatbuffers::Vector<T> *values) {
    spend(values->size());
    requireAligned(values);
    if constexpr (std::is_arithmetic_v<T>) {
      return std::vector<T>(values->data(), values->data() + values->size());
    } else {
      std::vector<decltype(read(values->Get(0)))> items;
      items.reserve(values->size());
      for (const auto *value : *values)
        items.push_back(read(value));
      return items;
    }
  }

  std::string read(const flatbuffers::String *text) {
    spend(text->size());
    return text->str();
  }
  static Range read(const fb::Range *range) {
    return {range->lo(), range->hi()};
  }
  static Link read(const fb::Link *link) {
    return {link->bandwidth(), link->latency()};
  }
  static Box read(const fb::Box *box) {
    return {{read(&box->layers()), read(&box->experts()), read(&box->rows()),
             read(&box->cols())}};
  }
  static HostBuffer read(const fb::HostBuffer *buffer) {
    return {buffer->ranks(), buffer->image(), buffer->spare()};
  }
  static Move read(const fb::Move *move) {
    return {move->source(), move->target(), read(&move->box()),
            enumerator(move->wire(), lastDType)};
  }
  static Padding read(const fb::Padding *padding) {
    return {padding->buffer(), padding->ranks(), read(&padding->elements())};
  }
  static TrainState read(const fb::TrainState *state) {
    return {enumerator(state->kind(), StateKind::Optimizer), state->ranks(),
            state->bytes()};
  }
  static Collective read(const fb::Collective *collective) {
    return {enumerator(collective->kind(), CollectiveKind::AllGather),
            collective->group(), collective->root(), collective->offset(),
            collective->bytes()};
  }
  static Action read(const fb::Action *action) {
    return {enumerator(action->kind(), ActionKind::Sleep),
            enumerator(action->state(), StateKind::Weights)};
  }
  std::vector<Rank> read(const fb::RankSet *set) { return all(set->ranks()); }

  static Encoding read(const fb::Encoding *encoding) {
    if (!encoding)
      return {};
    return {encoding->block_rows(),
            encoding->block_cols(),
            enumerator(encoding->element(), lastDType),
            enumerator(encoding->scale(), ScaleType::E8M0),
            encoding->floor(),
            encoding->divides()};
  }

  Tensor read(const fb::Tensor *tensor) {
    return {read(tensor->name()),
            all(tensor->shape()),
            all(tensor->layers()),
            tensor->experts(),
            enumerator(tensor->role(), TensorRole::LoraB),
            tensor->base(),
            tensor->lora_scale(),
            read(tensor->encoding())};
  }

  Buffer read(const fb::Buffer *buffer) {
    std::optional<SharedStorage> storage;
    if (buffer->storage() != noId)
      storage = {buffer->storage(), buffer->storage_bytes(),
                 buffer->storage_per_layer()};
    return {enumerator(buffer->side(), Side::Workspace),
            read(buffer->name()),
            enumerator(buffer->dtype(), lastDType),
            all(buffer->shape()),
            buffer->ranks(),
            read(buffer->layers()),
            read(buffer->experts()),
            buffer->chunk(),
            buffer->slack(),
            all(buffer->aliases()),
            buffer->kept(),
            buffer->batch(),
            enumerator(buffer->use(), BufferUse::Loader),
            storage};
  }

  Piece read(const fb::Piece *piece) {
    std::vector<int64_t> strides = all(piece->strides());
    if (strides.size() != numDims)
      refuse("malformed plan: a piece has ", strides.size(), " strides");
    return {piece->buffer(),
            piece->tensor(),
            piece->ranks(),
            read(piece->box()),
            piece->first_layer(),
            piece->first_expert(),
            piece->offset(),
            {strides[Layer], strides[Expert], strides[Row], strides[Col]},
            piece->scales(),
            piece->lora_a(),
            piece->lora_b()};
  }

  MeshAxis read(const fb::MeshAxis *axis) {
    return {read(axis->name()), axis->extent()};
  }

  Mesh read(const fb::Mesh *mesh) {
    return {read(mesh->label()), all(mesh->axes()), all(mesh->ranks()),
            mesh->flat_storage()};
  }

  Layouts read(const fb::Layouts *layouts) {
    RankSets sets;
    for (std::vector<Rank> &ranks : all(layouts->rank_sets())) {
      Id expected = sets.size();
      if (sets.intern(ranks) != expected ||
          !std::ranges::equal(sets[expected], ranks))
        refuse("malformed plan: a rank set is repeated or out of order");
    }
    return {read(layouts->model()),
            layouts->world_size(),
            read(layouts->train()),
            read(layouts->rollout()),
            std::move(sets),
            all(layouts->tensors()),
            all(layouts->buffers()),
            all(layouts->pieces()),
            all(layouts->paddings()),
            all(layouts->states()),
            limit(layouts->replay_scratch()),
            layouts->replicas() ? all(layouts->replicas())
                                : std::vector<int32_t>()};
  }

  Cluster read(const fb::Cluster *cluster) {
    return {read(cluster->name()),        cluster->chosen(),
            cluster->ranks_per_host(),    cluster->nics_per_host(),
            cluster->device_memory(),     cluster->host_memory(),
            cluster->local_peer_memory(), cluster->remote_peer_memory(),
            read(cluster->device()),      read(cluster->pcie()),
            read(cluster->local()),       read(cluster->nic())};
  }

  MemoryPlan read(const fb::MemoryPlan *memory) {
    std::optional<TargetDevice> device;
    if (memory->device() != -1)
      device = enumerator(memory->device(), TargetDevice::Cuda);
    std::vector<Action> enter = all(memory->enter());
    if (memory->stays()) {
      std::vector<int64_t> stays = all(memory->stays());
      for (size_t i = 0; i < std::min(enter.size(), stays.size()); ++i)
        enter[i].stays = stays[i];
    }
    return {enumerator(memory->rollout(), RolloutMemory::Managed),
            memory->kv_cache(),
            memory->reserve(),
            limit(memory->device_limit()),
            limit(memory->host_limit()),
            std::move(enter),
            all(memory->exit()),
            device};
  }

  Places read(const fb::Places *places) {
    return {places->ranks(), all(places->offsets())};
  }

  Stream read(const fb::Stream *stream) {
    return {all(stream->moves()), stream->window(), read(stream->pack()),
            read(stream->unpack())};
  }

  Send read(const fb::Send *send) {
    return {send->stream(), send->from(), send->offset(), read(send->to())};
  }

  Forward read(const fb::Forward *forward) {
    return {forward->from(), forward->offset(), forward->bytes(),
            read(forward->to())};
  }

  Step read(const fb::Step *step) {
    return {all(step->sends()), all(step->collectives()),
            step->forwards() ? all(step->forwards()) : std::vector<Forward>()};
  }

  bool isHere(const fb::Places *places) const {
    validateId(places->ranks(), hasRank.size(), "rank set");
    return hasRank[places->ranks()];
  }

  Step readPart(const fb::Step *step, std::vector<bool> &handled) {
    spend(step->sends()->size());
    Step part{{}, all(step->collectives())};
    for (const fb::Send *send : *step->sends())
      if (send->from() == result.partOf || isHere(send->to())) {
        validateId(send->stream(), handled.size(), "stream");
        handled[send->stream()] = true;
        part.sends.push_back(read(send));
      }
    if (!step->forwards())
      return part;
    spend(step->forwards()->size());
    for (const fb::Forward *forward : *step->forwards())
      if (forward->from() == result.partOf || isHere(forward->to()))
        part.forwards.push_back(read(forward));
    return part;
  }

  void noteTargets(const fb::Stream *stream, std::vector<bool> &written) {
    const std::vector<Piece> &pieces = result.layouts.pieces;
    spend(stream->moves()->size());
    requireAligned(stream->moves());
    for (const fb::Move *move : *stream->moves()) {
      validateId(move->target(), pieces.size(), "piece");
      Id buffer = pieces[move->target()].buffer;
      validateId(buffer, written.size(), "buffer");
      written[buffer] = true;
    }
  }

  void readPart(const fb::Phase *phase, Phase &part) {
    std::vector<bool> handled(phase->streams()->size());
    std::vector<bool> written(result.layouts.buffers.size());
    spend(handled.size() + phase->steps()->size());
    for (const fb::Step *step : *phase->steps())
      part.steps.push_back(readPart(step, handled));
    part.streams.resize(handled.size());
    for (size_t id = 0; id < handled.size(); ++id) {
      const fb::Stream *stream = phase->streams()->Get(id);
      if (handled[id] || isHere(stream->pack()) || isHere(stream->unpack()))
        part.streams[id] = read(stream);
      else
        noteTargets(stream, written);
    }
    for (Id buffer = 0; buffer < std::ssize(written); ++buffer)
      if (written[buffer])
        part.otherTargets.push_back(buffer);
  }

  Phase read(const fb::Phase *phase) {
    Phase decoded{.rounds = phase->rounds(),
                  .waits = phase->waits(),
                  .measures = all(phase->measures()),
                  .relayed = all(phase->relayed()),
                  .pipelined = phase->pipelined(),
                  .background = phase->background()};
    if (result.partOf) {
      readPart(phase, decoded);
    } else {
      decoded.streams = all(phase->streams());
      decoded.steps = all(phase->steps());
    }
    return decoded;
  }

public:
  explicit Decoder(size_t bodyBytes) : elementsLeft(bodyBytes) {}

  Plan read(const fb::Plan *plan, std::optional<Rank> rank) && {
    result = {read(plan->layouts()), read(plan->cluster()),
              read(plan->memory()),  plan->staging_limit(),
              plan->slots(),         all(plan->slot_bytes()),
              all(plan->groups())};
    result.partOf = rank;
    result.mode = enumerator(plan->mode(), SyncMode::Delta);
    if (plan->host_buffers())
      result.hostBuffers = all(plan->host_buffers());
    const RankSets &sets = result.layouts.rankSets;
    for (Id id = 0; rank && id < sets.size(); ++id)
      hasRank.push_back(contains(sets[id], *rank));
    result.phases = all(plan->phases());
    return std::move(result);
  }
};

} // namespace

Plan decodePlan(std::string_view body, std::optional<Rank> rank) {
  if (body.size() >= FLATBUFFERS_MAX_BUFFER_SIZE)
    refuse("malformed plan: it is larger than 2 GiB");
  // The caller's bytes may lie at any address.
  std::vector<uint64_t> aligned(body.size() / sizeof(uint64_t) + 1);
  std::memcpy(aligned.data(), body.data(), body.size());
  const auto *data = reinterpret_cast<const uint8_t *>(aligned.data());

  constexpr int maxDepth = 16;
  auto maxTables = static_cast<flatbuffers::uoffset_t>(body.size());
  flatbuffers::Verifier verifier(data, body.size(), maxDepth, maxTables);
  if (!fb::VerifyPlanBuffer(verifier))
    refuse("malformed plan: its body is not a valid FlatBuffer");
  return Decoder(body.size()).read(fb::GetPlan(data), rank);
}

} // namespace reshard
