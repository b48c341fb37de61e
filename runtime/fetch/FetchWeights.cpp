#include "runtime/fetch/FetchWeights.h"

#include "runtime/fetch/Hub.h"
#include "runtime/format/BundleFile.h"
#include "runtime/log/Log.h"
#include "support/Cores.h"
#include "support/FileLock.h"
#include "support/Sha256.h"
#include "support/Units.h"

#include <algorithm>
#include <deque>
#include <future>
#include <thread>

namespace neb {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;
using Wanted = std::vector<const proto::Variable *>;

constexpr Seconds kReportEvery{5};

/// What is downloaded and checked as one: a tensor, or a whole shard.
struct Piece {
  Shard shard;
  uint64_t offset = 0, bytes = 0;
  std::string sha256;
  Wanted variables;
};

std::vector<Piece> cutIntoPieces(const Wanted &variables, bool mayTakeParts) {
  std::map<std::pair<std::string, uint64_t>, Piece> pieces;
  for (const proto::Variable *variable : variables) {
    WeightSource source = fromProto(variable->source());
    const auto &[shard, offset, sha256] = *source.extent();
    Piece piece = mayTakeParts && !sha256.empty()
                      ? Piece{shard, offset, source.spec.bytes(), sha256}
                      : Piece{shard, 0, shard.bytes, shard.sha256};
    pieces.try_emplace({shard.sha256 + piece.sha256, piece.offset}, piece)
        .first->second.variables.push_back(variable);
  }
  std::vector<Piece> list;
  list.reserve(pieces.size());
  for (auto &[key, piece] : pieces)
    list.push_back(std::move(piece));
  return list;
}

class Fetcher {
public:
  Fetcher(const FetchOptions &options, const std::atomic<bool> &stop)
      : options(options), stop(stop) {}

  Status run(const Wanted &named) {
    NEB_TRY(createFolder(options.folder));
    NEB_ASSIGN(FileLock lock, awaitLock());
    Wanted local, remote;
    for (const proto::Variable *variable : lacking(named)) {
      // So whoever brings the rest in another way can tell by the names what is missing.
      NEB_TRY(removeAll(options.folder / fetchedName(variable->source())));
      (variable->source().has_extent() && options.weights.empty() ? remote : local)
          .push_back(variable);
    }
    NEB_TRY(checkRoom(local, remote));
    NEB_TRY(readLocal(local));
    NEB_ASSIGN(bool isDone, download(cutIntoPieces(remote, /*mayTakeParts=*/true)));
    if (!isDone) {
      logInfo("the server gives only whole files");
      NEB_TRY(download(cutIntoPieces(lacking(remote), /*mayTakeParts=*/false)));
    }
    logInfo("the weights are in {}", options.folder.string());
    return {};
  }

  Wanted lacking(Wanted variables) const {
    std::erase_if(variables, [&](const proto::Variable *variable) {
      return isFetched(options.folder, variable->source());
    });
    return variables;
  }

private:
  /// Runs that share the folder take turns.
  Result<FileLock> awaitLock() const {
    for (bool hasSaid = false;; hasSaid = true) {
      NEB_ASSIGN(std::optional<FileLock> lock, FileLock::tryLock(options.folder / ".lock"));
      if (lock)
        return std::move(*lock);
      if (!hasSaid)
        logInfo("waiting for another process, which fetches to {}", options.folder.string());
      NEB_TRY(checkStop());
      std::this_thread::sleep_for(Seconds(0.2));
    }
  }

  Status checkStop() const {
    if (stop)
      return tl::unexpected(Error{ExitStatus::StoppedAndSaved,
                                  "stopped while fetching the weights; the same command goes on"});
    return {};
  }

  fs::path fileOf(const Piece &piece) const {
    return options.folder / (piece.sha256 + ".download");
  }

  uint64_t bytesToCome(const Piece &piece) const {
    std::error_code isAbsent;
    uint64_t held = fs::file_size(fileOf(piece), isAbsent);
    return piece.bytes - (isAbsent ? 0 : std::min(held, piece.bytes));
  }

  Status checkRoom(const Wanted &local, const Wanted &remote) const {
    uint64_t needed = 0;
    for (const Piece &piece : cutIntoPieces(remote, /*mayTakeParts=*/true))
      needed = std::max(needed, bytesToCome(piece));
    for (const Wanted *variables : {&local, &remote})
      for (const proto::Variable *variable : *variables)
        needed += fetchedFileBytes(variable->source());
    std::error_code isUnknown;
    if (uint64_t free = fs::space(options.folder, isUnknown).available; free < needed)
      return systemFailure("{}: the weights need {} more of this disk, which has {} free; make "
                           "room, or name another folder with --fetch-to",
                           options.folder.string(), formatBytes(needed), formatBytes(free));
    return {};
  }

  void begin(std::string_view verb, uint64_t bytes) {
    doing = verb;
    total = bytes;
    done = 0;
    start = lastReport = Clock::now();
    if (bytes > 0)
      logInfo("{} {} of weights", doing, formatBytes(total));
  }

  Status advance(uint64_t bytes) {
    done = std::min(total, done + bytes);
    if (Clock::time_point now = Clock::now(); now - lastReport >= kReportEvery) {
      lastReport = now;
      logInfo("{}: {} of {}{}", doing, formatBytes(done), formatBytes(total),
              done == 0 ? ""
                        : fmt::format(", {} left",
                                      formatSeconds(Seconds(now - start) * (total - done) / done)));
    }
    return checkStop();
  }

  /// Two models' files may have the same name, and even the same size.
  fs::path folderWith(const Shard &shard) {
    auto [known, isNew] = folders.try_emplace(shard.sha256, options.weights.front());
    if (isNew && options.weights.size() > 1)
      for (const fs::path &folder : options.weights)
        if (sha256OfFile(folder / shard.name).value_or("") == shard.sha256)
          return known->second = folder;
    return known->second;
  }

  Status readLocal(const Wanted &variables) {
    uint64_t bytes = 0;
    for (const proto::Variable *variable : variables)
      bytes += toSpec(variable->source().type()).bytes();
    begin("preparing", bytes);
    SourceReader reader;
    // Reading waits for the disk, but drawing is arithmetic, and so takes every core.
    std::deque<std::pair<std::future<Status>, uint64_t>> pending;
    auto finishAllBut = [&](size_t count) -> Status {
      for (; pending.size() > count; pending.pop_front()) {
        NEB_TRY(pending.front().first.get());
        NEB_TRY(advance(pending.front().second));
      }
      return {};
    };
    for (const proto::Variable *variable : variables) {
      WeightSource source = fromProto(variable->source());
      auto *extent = std::get_if<ShardExtent>(&source.place);
      if (extent)
        extent->shard.folder = folderWith(extent->shard);
      auto write = [this, &reader, variable, source] {
        return writeFetched(options.folder, *variable,
                            [&](const ByteSink &sink) { return reader.stream(source, sink); });
      };
      pending.emplace_back(std::async(extent ? std::launch::deferred : std::launch::async, write),
                           source.spec.bytes());
      NEB_TRY(finishAllBut(extent ? 0 : usableCores() - 1));
    }
    return finishAllBut(0);
  }

  /// Returns false if it met a server that cannot give a part of a file.
  Result<bool> download(const std::vector<Piece> &pieces) {
    uint64_t bytes = 0;
    for (const Piece &piece : pieces) {
      if (piece.shard.repository.empty())
        return badInput(
            "this bundle takes weights from {}, which is of a model in a folder and not "
            "on the hub; copy that folder here, and name it with --weights",
            piece.shard.name);
      bytes += bytesToCome(piece);
    }
    begin("downloading", bytes);
    Hub hub(std::bind_front(&Fetcher::advance, this));
    for (const Piece &piece : pieces) {
      NEB_ASSIGN(bool hasIt, downloadSound(hub, piece));
      for (const proto::Variable *variable : hasIt ? piece.variables : Wanted()) {
        const proto::Source &source = variable->source();
        NEB_TRY(writeFetched(options.folder, *variable, [&](const ByteSink &sink) {
          return streamTensor(fileOf(piece), source.extent().offset() - piece.offset,
                              toSpec(source.type()), sink);
        }));
        NEB_TRY(advance(0));
      }
      NEB_TRY(removeAll(fileOf(piece)));
      if (!hasIt)
        return false;
    }
    return true;
  }

  Result<bool> downloadSound(Hub &hub, const Piece &piece) const {
    // A power cut may have spoilt what an earlier process left.
    for (bool isResumed = bytesToCome(piece) < piece.bytes;; isResumed = false) {
      NEB_ASSIGN(bool hasIt, hub.download(piece.shard, piece.offset, piece.bytes, fileOf(piece)));
      if (!hasIt)
        return false;
      NEB_ASSIGN(std::string digest, sha256OfFile(fileOf(piece)));
      if (digest == piece.sha256)
        return true;
      NEB_TRY(removeAll(fileOf(piece)));
      if (!isResumed)
        return systemFailure(
            "{} of \"{}\" arrived damaged, or is not the file that this bundle was "
            "compiled for: {} bytes from {} have the SHA-256 {}, not {}; check "
            "HF_ENDPOINT and any proxy, and start again",
            piece.shard.name, piece.shard.repository, piece.bytes, piece.offset, digest,
            piece.sha256);
    }
  }

  const FetchOptions &options;
  const std::atomic<bool> &stop;
  std::map<std::string, fs::path> folders; // by a shard's digest
  std::string_view doing;
  uint64_t total = 0, done = 0;
  Clock::time_point start, lastReport;
};

} // namespace

Status fetchWeights(const proto::Bundle &bundle, const FetchOptions &options,
                    const std::atomic<bool> &stop) {
  Wanted named;
  std::set<std::string> files;
  for (const proto::Variable &variable : bundle.variables())
    if (variable.has_source() && files.insert(fetchedName(variable.source())).second)
      named.push_back(&variable);
  // A folder that has them all may be one that cannot be written to.
  Fetcher fetcher(options, stop);
  Wanted lacking = fetcher.lacking(named);
  return lacking.empty() ? Status() : fetcher.run(lacking);
}

} // namespace neb
