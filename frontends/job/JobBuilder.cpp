#include "frontends/job/JobBuilder.h"

#include "ir/Locations.h"

using namespace mlir;

namespace neb::job {

Location JobBuilder::at(std::string_view key) {
  return locationOf(ops.getContext(), job.where(key));
}

FlatSymbolRefAttr JobBuilder::symbolOf(CloudId cloud) {
  return FlatSymbolRefAttr::get(ops.getContext(), job.clouds[cloud].name);
}

ArrayAttr JobBuilder::textsAttr(ArrayRef<std::string> texts) {
  return ops.getStrArrayAttr(llvm::to_vector_of<StringRef>(texts));
}

void JobBuilder::addCloud(CloudId id, DataAccess access, int64_t devices) {
  const Cloud &cloud = job.clouds[id];
  auto first = DeviceOp::create(ops, at(fmt::format("cloud.{}", id)), cloud.name, access);
  first.setBackend(cloud.device);
  first.setTarget(cloud.target);
  first.setVariant(cloud.variant);
  first.setThreads(cloud.threads.value_or(0));
  if (job.train.precision != Precision::Fp32)
    first.setPrecisionAttr(PrecisionAttr::get(ops.getContext(), job.train.precision));
  first.setMemory(cloud.memoryBytes);
  first.setSpeedAttr(ops.getF64FloatAttr(cloud.speed.value_or(1)));
  first.setExchangeFactorAttr(ops.getF64FloatAttr(cloud.exchangeFactor));
  first.setReplicas(cloud.replicas);
  if (cloud.site)
    first.setSite(job.clouds[*cloud.site].name);
  for (int64_t index = 1; index < devices; ++index) {
    auto further = cast<DeviceOp>(ops.clone(*first));
    further.setSymName(fmt::format("{}.{}", cloud.name, index));
    further.setCloud(cloud.name);
    further.setAccess(std::min(access, DataAccess::Shared));
  }
  if (devices > 1)
    LinkOp::create(ops, first.getLoc(), cloud.name, cloud.name, nullptr, nullptr,
                   CodecsAttr::get(ops.getContext(), Codec(), Codec(), 0), nullptr, false);
}

void JobBuilder::addLink(size_t index, const Link &link) {
  SmallVector<CodecsAttr> codecs{CodecsAttr::get(ops.getContext(), link.forward, link.backward, 0)};
  for (const CodecPhase &phase : link.phases)
    codecs.push_back(
        CodecsAttr::get(ops.getContext(), phase.forward, phase.backward, phase.fromStep));
  // A rehearsal's link is as fast as the machine, unless the job states its bandwidth.
  bool adapts = link.adapts && (link.bandwidth || !job.isRehearsal);
  auto op = LinkOp::create(
      ops, at(fmt::format("link.{}", index)), symbolOf(link.first), symbolOf(link.second),
      link.bandwidth ? ops.getF64FloatAttr(link.bandwidth->bitsPerSecond) : FloatAttr(),
      link.roundTrip ? ops.getF64FloatAttr(link.roundTrip->count()) : FloatAttr(), nullptr, nullptr,
      adapts ? ops.getUnitAttr() : UnitAttr());
  op.setAllCodecs(codecs);
  if (std::ranges::any_of(job.models, &Model::startsAtRandom))
    op.setLeastBits(kLeastBitsFromScratch);
}

void JobBuilder::addDataSet(const Data &data, int64_t batchSize) {
  std::string key = job.dataSets.size() == 1
                        ? "data.trust"
                        : fmt::format("data.{}.trust", &data - job.dataSets.data());
  DataSetOp::create(ops, at(key), data.name, job.clouds[data.owner].name, batchSize,
                    textsAttr(ArrayRef(data.holders).drop_front()), textsAttr(data.trusted),
                    job.isRehearsal);
}

void JobBuilder::addMirrors() {
  for (auto [id, cloud] : llvm::enumerate(job.clouds))
    if (cloud.mirror)
      MirrorOp::create(ops, at(fmt::format("cloud.{}.mirror_to", id)), symbolOf(id),
                       symbolOf(*cloud.mirror));
}

void JobBuilder::addSurroundings() {
  const std::optional<DataParallel> &strategy = job.train.dataParallel;
  for (CloudId id = 0; id < job.clouds.size(); ++id)
    addCloud(id, DataAccess::None, /*devices=*/1);
  // Streams cross as they are. A link within a part takes that part's codecs when they are linked.
  for (auto [index, link] : llvm::enumerate(job.links))
    addLink(index, job.joinsSites(link)
                       ? link
                       : Link{link.first, link.second, link.bandwidth, link.roundTrip});
  auto attributeOf = [&](std::optional<int64_t> value) {
    return value ? ops.getI64IntegerAttr(*value) : IntegerAttr();
  };
  if (strategy)
    ExchangeOp::create(ops, at("train.strategy"), strategy->syncEvery, strategy->outerLearningRate,
                       strategy->outerMomentum, attributeOf(strategy->fragments),
                       attributeOf(strategy->delay), job.sitesMayLeave());
}

} // namespace neb::job
