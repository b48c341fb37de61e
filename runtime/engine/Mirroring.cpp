#include "runtime/engine/Mirroring.h"

#include "runtime/log/Log.h"

#include <algorithm>
#include <cassert>

namespace neb {
namespace {

constexpr Seconds kRetryInterval{30};

constexpr Seconds kReportInterval{10};
/// A piece that has left cannot be overtaken, so each takes the link for only this long.
constexpr Seconds kPieceTime{0.005};
constexpr double kLeastPieceBytes = 256, kMostPieceBytes = 256 << 10;
/// Enough for the longest round trip. The transport holds them back until the link is idle.
constexpr size_t kMostUnanswered = 256;

} // namespace

Mirroring::Mirroring(LocalCloud &cloud, Host &host, Broadcaster &notices, const Start &start)
    : cloud(cloud), host(host), notices(notices), attempt(start.attempt), mirrored(start.mirrored),
      firstStep(start.progress.step) {
  for (CloudId owner = 0; owner < cloud.cloudCount(); ++owner)
    if (cloud.mirrorOf(owner))
      mirrored.try_emplace(owner, 0);
  bool borrows = start.donors.contains(cloud.id());
  source = borrows ? start.donors.at(cloud.id()) : cloud.mirrorOf(cloud.id());
  if (borrows || start.lacking.contains(cloud.id()))
    awaitedStep = start.progress.step;
}

/// An empty mirror does not wait for its turn if there is a checkpoint to begin with.
bool Mirroring::isDue(int64_t step, int64_t newest) const {
  return step > newest && (cloud.mirrorsAt(step) || (newest == 0 && step == firstStep));
}

void Mirroring::offer(int64_t step) {
  if (cloud.mirrorOf(cloud.id()) && isDue(step, ownStep()))
    enqueue(step);
}

void Mirroring::hurry(int64_t step) {
  if (std::exchange(isHurrying, true))
    return;
  failed.clear();
  nextUpload = {};
  if (!cloud.mirrorOf(cloud.id()) || step <= ownStep())
    return;
  enqueue(step);
  logInfo("saved step {}, and copying it to cloud \"{}\"; until that is done, it is only in {}",
          step, cloud.nameOf(*cloud.mirrorOf(cloud.id())), cloud.run.path().string());
}

void Mirroring::enqueue(int64_t step) {
  if (step == offered)
    return;
  auto upload = uploads.find(cloud.id());
  bool isUnderWay = upload != uploads.end() && upload->second.step == offered;
  if (offered > uploaded && !isUnderWay)
    skip(offered);
  offered = step;
}

void Mirroring::skip(int64_t step) {
  proto::Notice notice;
  notice.mutable_mirrored()->set_cloud(cloud.id());
  notice.mutable_mirrored()->set_step(step);
  notice.mutable_mirrored()->set_skipped(true);
  notices.post(std::move(notice));
}

void Mirroring::note(const proto::Mirrored &news) {
  std::set<int64_t> &steps = skipped[news.cloud()];
  if (news.skipped()) {
    steps.insert(news.step());
  } else {
    mirrored[news.cloud()] = news.step();
    steps.erase(steps.begin(), steps.upper_bound(news.step()));
  }
}

void Mirroring::giveBack(CloudId owner, int64_t step) {
  logInfo("returning the checkpoint of step {} to cloud \"{}\"", step, cloud.nameOf(owner));
  startUpload(owner, owner, step);
}

void Mirroring::lend(CloudId site, int64_t step) {
  logInfo("sending the checkpoint of step {} to cloud \"{}\"", step, cloud.nameOf(site));
  startUpload(site, site, step);
}

void Mirroring::startUpload(CloudId owner, CloudId peer, int64_t step) {
  assert(!uploads.contains(owner) && "receipts do not say which copy they answer");
  bool isLent = cloud.sitesMayLeave();
  assert((isLent || cloud.mirrorOf(owner) == (owner == cloud.id() ? peer : cloud.id())) &&
         "a checkpoint goes only between its cloud and its mirror");
  Result<std::vector<MappedFile>> files =
      cloud.run.checkpointsOf(isLent ? cloud.id() : owner).open(step);
  uploads[owner] = {peer, step, files.value_or(std::vector<MappedFile>()), host.clock.now()};
  if (!files) {
    logWarning("{}", files.error().message);
    uploads[owner].failed = true;
  }
}

bool Mirroring::isAwaited(int64_t step) const { return isHurrying || step == cloud.lastStep(); }

/// Only the step at which the run ends pushes an older one aside. If each newer one did, a slow
/// link would never complete a copy.
bool Mirroring::isStale(const Upload &upload) const {
  return upload.step < offered && isAwaited(offered) && upload.file < upload.files.size();
}

void Mirroring::report(CloudId owner, Upload &upload) {
  Seconds now = host.clock.now();
  if (upload.failed || upload.answeredBytes == 0 || now < upload.reported + kReportInterval)
    return;
  upload.reported = now;
  double total = 0;
  for (const MappedFile &file : upload.files)
    total += double(file.bytes().size());
  double done = double(upload.answeredBytes) / total;
  std::string text =
      fmt::format("copying step {} to cloud \"{}\": {:.0f}% of {}, and about {} to go", upload.step,
                  cloud.nameOf(upload.peer), 100 * done, formatBytes(total),
                  formatSeconds((now - upload.started) * (1 - done) / done));
  if (owner != cloud.id() || isAwaited(upload.step))
    logNote("{}", text);
  else
    logInfo("{}", text);
}

void Mirroring::advance() {
  // A link too slow for every mirror that is due skips to the newest.
  if (offered > uploaded && !uploads.contains(cloud.id()) && host.clock.now() >= nextUpload)
    startUpload(cloud.id(), *cloud.mirrorOf(cloud.id()), offered);
  for (auto &[owner, upload] : uploads) {
    upload.failed |= owner == cloud.id() && isStale(upload);
    sendPieces(owner, upload);
    report(owner, upload);
  }
  std::erase_if(uploads, [&](const auto &entry) {
    const auto &[owner, upload] = entry;
    if (!upload.unanswered.empty() || owner != cloud.id())
      return upload.unanswered.empty();
    if (!upload.failed) {
      assert(upload.file == upload.files.size() && "a copy counts only when it is whole");
      uploaded = upload.step;
    } else if (!isAwaited(offered) || upload.step == offered) {
      failed[owner] = upload.step;
      nextUpload = host.clock.now() + kRetryInterval;
    }
    if (upload.failed && upload.step < offered)
      skip(upload.step);
    return true;
  });
}

void Mirroring::sendPieces(CloudId owner, Upload &upload) {
  double rate = host.transport.figuresOf(upload.peer).bytesPerSecondOut;
  auto pieceBytes =
      size_t(std::clamp(rate * kPieceTime.count(), kLeastPieceBytes, kMostPieceBytes));
  while (!upload.failed && upload.file < upload.files.size() &&
         upload.unanswered.size() < kMostUnanswered) {
    const MappedFile &file = upload.files[upload.file];
    std::string_view data = asText(file.bytes()).substr(upload.offset, pieceBytes);
    proto::Envelope envelope;
    proto::Piece &piece = *envelope.mutable_piece();
    piece.set_attempt(attempt);
    piece.set_cloud(owner);
    piece.set_step(upload.step);
    piece.set_file(upload.file);
    piece.set_offset(upload.offset);
    piece.set_data(std::string(data));
    file.evict();
    upload.offset += data.size();
    if (upload.offset == file.bytes().size()) {
      ++upload.file;
      upload.offset = 0;
    }
    piece.set_last(upload.file == upload.files.size());
    upload.unanswered.push_back(data.size());
    host.transport.sendWhenIdle(upload.peer, std::move(envelope));
  }
}

void Mirroring::receive(CloudId peer, const proto::Receipt &receipt) {
  auto entry = uploads.find(receipt.cloud());
  if (entry == uploads.end() || entry->second.peer != peer || entry->second.unanswered.empty())
    return;
  Upload &upload = entry->second;
  upload.answeredBytes += upload.unanswered.front();
  upload.unanswered.pop_front();
  if (!receipt.error().empty() && !std::exchange(upload.failed, true))
    logWarning("cloud \"{}\" could not take the checkpoint of step {}: {}", cloud.nameOf(peer),
               upload.step, receipt.error());
}

Status Mirroring::receive(CloudId peer, proto::Piece piece) {
  // It waited for the link to be idle, so a later attempt may have overtaken it.
  if (piece.attempt() != attempt)
    return {};
  CloudId owner = piece.cloud();
  int64_t step = piece.step();
  bool isExpected = owner == cloud.id() ? source == peer && awaitedStep == step
                                        : owner == peer && cloud.mirrorOf(owner) == cloud.id();
  if (!isExpected || step <= 0)
    return systemFailure("it sent a checkpoint that this cloud does not keep");
  bool isLast = piece.last();
  jobs.submit(
      host.disk,
      [&store = cloud.run.checkpointsOf(owner), piece = std::move(piece)]() -> Status {
        NEB_TRY(store.addPiece(piece.file(), piece.offset(), asBytes(piece.data())));
        return piece.last() ? store.adoptPieces(piece.step()) : Status();
      },
      std::bind_front(&Mirroring::conclude, this, peer, owner, step, isLast));
  return {};
}

void Mirroring::conclude(CloudId peer, CloudId owner, int64_t step, bool isLast,
                         const Status &status) {
  proto::Envelope envelope;
  envelope.mutable_receipt()->set_cloud(owner);
  if (!status) {
    envelope.mutable_receipt()->set_error(status.error().message);
    failed[owner] = step;
  }
  notices.send(peer, std::move(envelope));

  if (owner == cloud.id() && (isLast || !status) && std::exchange(awaitedStep, std::nullopt))
    returnStatus = status;
  if (owner == cloud.id() || !isLast || !status)
    return;
  logInfo("mirrored step {} of cloud \"{}\"", step, cloud.nameOf(owner));
  proto::Notice notice;
  notice.mutable_mirrored()->set_cloud(owner);
  notice.mutable_mirrored()->set_step(step);
  notices.post(std::move(notice));
}

bool Mirroring::hasReached(int64_t step) const {
  return std::ranges::all_of(mirrored, [&](const auto &entry) {
    return entry.second >= step ||
           (entry.first != cloud.id() && cloud.mirrorOf(entry.first) != cloud.id());
  });
}

std::set<CloudId> Mirroring::partners(int64_t step) const {
  std::set<CloudId> clouds;
  for (auto [owner, newest] : mirrored) {
    if (newest >= step || (failed.contains(owner) && failed.at(owner) == step))
      continue;
    if (owner == cloud.id())
      clouds.insert(*cloud.mirrorOf(owner));
    else if (cloud.mirrorOf(owner) == cloud.id())
      clouds.insert(owner);
  }
  return clouds;
}

bool Mirroring::pins(int64_t step) const {
  return std::ranges::any_of(mirrored, [&](const auto &entry) {
    auto [owner, newest] = entry;
    bool isSkipped =
        step < firstStep || (skipped.contains(owner) && skipped.at(owner).contains(step));
    return step == newest || (isDue(step, newest) && !isSkipped);
  });
}

} // namespace neb
