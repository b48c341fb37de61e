#include "runtime/engine/LinkWatch.h"

#include "runtime/log/Log.h"
#include "support/Codec.h"

#include <algorithm>

namespace neb {
namespace {

/// A link is far from what was stated if it is so for this many steps in a row,
constexpr int kOddSteps = 5;
/// by these factors. Short bursts flatter a link.
constexpr double kSlower = 2, kFaster = 4;
/// Less than this is lost in a busy machine's noise.
constexpr Seconds kLeastSending{0.1};
constexpr uint64_t kLeastBytes = 32 << 10;

} // namespace

LinkWatch::LinkWatch(LocalCloud &cloud, const Transport &transport, Broadcaster &notices,
                     int64_t firstStep)
    : cloud(cloud), transport(transport), notices(notices), adoptedStep(firstStep) {}

CodecBits LinkWatch::choose(int64_t step) {
  if (cloud.replayed)
    return cloud.replayed->at(step);
  const CodecLog &log = cloud.run.codecs();
  CodecBits bits = log.at(step);
  if (step > std::max(adoptedStep, log.lastStep()))
    for (const auto &[link, chooser] : choosers)
      bits[link] = chooser.bits();
  return bits;
}

void LinkWatch::adopt(int64_t step, const CodecBits &bits) {
  CodecBits earlier = cloud.run.codecs().at(adoptedStep);
  adoptedStep = step;
  cloud.run.codecs().note(step, bits);
  for (size_t index = 0; index < bits.size(); ++index) {
    if (bits[index] == earlier[index])
      continue;
    // The record has overruled what this attempt had measured.
    if (choosers.contains(index) && choosers.at(index).bits() != int(bits[index]))
      choosers.erase(index);
    if (const proto::Link &link = cloud.bundle.links(int(index)); link.first() == cloud.id())
      logNote("step {}: the link to cloud \"{}\" is {}, so its codec is now {}", step,
              cloud.nameOf(link.second()), bits[index] < earlier[index] ? "slow" : "faster",
              Codec{.format = formatWithBits(int(bits[index]))}.str());
  }
}

void LinkWatch::startStep() {
  for (CloudId peer : cloud.peers)
    before[peer] = transport.figuresOf(peer).arrivals;
}

void LinkWatch::endStep(int64_t step, Seconds compute, size_t batches) {
  microBatches = batches;
  proto::Notice notice;
  proto::Load &load = *notice.mutable_load();
  load.set_step(step);
  load.set_compute_seconds(float(compute.count()));
  for (size_t index = 0; index < size_t(cloud.bundle.links_size()); ++index) {
    const proto::Link &link = cloud.bundle.links(int(index));
    if (link.first() != cloud.id() && link.second() != cloud.id())
      continue;
    CloudId peer = link.first() == cloud.id() ? link.second() : link.first();
    Arrivals total = transport.figuresOf(peer).arrivals;
    Arrivals own{total.bytes - before[peer].bytes, total.busy - before[peer].busy};
    before[peer] = total;
    if (link.adaptive_bits() == 0) {
      compareWithJob(index, peer, own);
      continue;
    }
    proto::Load::Incoming &incoming = *load.add_incoming();
    incoming.set_link(index);
    incoming.set_bytes(own.bytes);
    incoming.set_busy_seconds(float(own.busy.count()));
  }
  if (!cloud.run.codecs().at(step).empty())
    notices.post(std::move(notice));
}

void LinkWatch::compareWithJob(size_t link, CloudId peer, Arrivals arrivals) {
  Bandwidth stated{cloud.bundle.links(int(link)).bits_per_second()};
  double bits = 8.0 * double(arrivals.bytes);
  int &count = oddSteps[link];
  if (stated.bitsPerSecond <= 0 || count == kOddSteps)
    return;
  Seconds expected(bits / stated.bitsPerSecond);
  bool isSlow = arrivals.busy > kSlower * expected + kLeastSending;
  if (arrivals.bytes < kLeastBytes)
    return;
  bool isFast = expected > kLeastSending && arrivals.busy < expected / kFaster;
  count = isSlow || isFast ? count + 1 : 0;
  if (count < kOddSteps)
    return;
  if (isSlow)
    logWarning("the link from cloud \"{}\" carries about {}, and the plan is for {}; correct its "
               "bandwidth in the job",
               cloud.nameOf(peer), formatBandwidth({bits / arrivals.busy.count()}),
               formatBandwidth(stated));
  else
    logNote("the link from cloud \"{}\" is several times as fast as the {} of the plan; "
            "with its true bandwidth, it might take a milder codec",
            cloud.nameOf(peer), formatBandwidth(stated));
}

void LinkWatch::note(const proto::Load &load) {
  std::vector<proto::Load> &loads = reports[load.step()];
  loads.push_back(load);
  if (loads.size() < notices.cloudsPresent())
    return;
  weigh(load.step(), loads);
  reports.erase(reports.begin(), reports.upper_bound(load.step()));
}

void LinkWatch::weigh(int64_t step, const std::vector<proto::Load> &loads) {
  Seconds compute(std::ranges::max(loads, {}, &proto::Load::compute_seconds).compute_seconds());
  std::map<size_t, LinkLoad> busiest;
  for (const proto::Load &load : loads)
    for (const proto::Load::Incoming &incoming : load.incoming())
      if (Seconds busy(incoming.busy_seconds()); busy >= busiest[incoming.link()].busy)
        busiest[incoming.link()] = {incoming.bytes(), busy, compute, microBatches};
  const CodecBits &then = cloud.run.codecs().at(step), &now = cloud.run.codecs().at(adoptedStep);
  for (const auto &[link, load] : busiest) {
    if (link >= now.size() || now[link] == 0)
      continue;
    if (CodecChooser &chooser =
            choosers
                .try_emplace(link, int(now[link]), int(cloud.bundle.links(int(link)).least_bits()))
                .first->second;
        chooser.bits() == int(then[link]))
      chooser.note(load);
  }
}

} // namespace neb
