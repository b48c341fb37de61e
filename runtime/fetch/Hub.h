// Downloads from the Hugging Face hub. The only door to libcurl.
#pragma once

#include "support/WeightSource.h"

#include <memory>

namespace neb {

class Hub {
public:
  /// Told often how many more bytes have arrived, which may be none. Its error ends the download.
  using Progress = std::function<Status(uint64_t bytes)>;

  explicit Hub(Progress progress);
  ~Hub();

  /// Makes `file` hold `bytes` of the shard from `offset` on, and keeps what it has of them
  /// already. Returns false if that is only a part of the shard, and the server gives only whole
  /// files.
  Result<bool> download(const Shard &shard, uint64_t offset, uint64_t bytes,
                        const std::filesystem::path &file);

private:
  struct Client;
  std::unique_ptr<Client> client;
};

} // namespace neb
