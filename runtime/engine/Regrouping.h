// How sites that may leave come to one line of sites.jsonl, at the start of an attempt.
//
// Each first promises the line's term on its disk. Only when all have, each writes the line, and
// trains. Any later group has one of these sites in it, and so takes a greater term. So the log
// with the greatest term is that of the last group that can have trained.
#pragma once

#include "runtime/engine/Broadcaster.h"
#include "runtime/engine/Rendezvous.h"

namespace neb {

class Regrouping {
public:
  Regrouping(LocalCloud &cloud, const Start &start);

  const SiteLog &log() const { return sites; }
  /// The sites that are to get this one's checkpoint.
  std::vector<CloudId> borrowers() const;

  /// Comes first of all, on the disk's thread. A site that is to copy also forgets its stray steps.
  Status promise() const;
  /// Once this site has its state.
  void announce(Broadcaster &notices) const;
  void note(CloudId origin) { unheard.erase(origin); }
  /// The sites whose promise is missing.
  const std::set<CloudId> &awaited() const { return unheard; }
  /// True just once, when the line is to be written.
  bool takeAgreement() { return unheard.empty() && std::exchange(isOpen, false); }

private:
  LocalCloud &cloud;
  SiteLog sites;
  SiteChange change;
  bool isNew;
  bool isOpen = false;
  std::set<CloudId> unheard;
};

} // namespace neb
