// What all jobs need whose parts were compiled apart.
#pragma once

#include "bundle/Compilation.h"

namespace neb::bundle {

/// Adds a link of the job that no part has. It carries no activations.
void addLink(const job::Job &job, const job::Link &link, const Codec &backward,
             mlir::ModuleOp module);

/// The whole of `parts`, which were linked into `module`.
Compilation gatherParts(const job::Job &job, std::vector<Compilation> parts,
                        mlir::OwningOpRef<mlir::ModuleOp> module);

} // namespace neb::bundle
