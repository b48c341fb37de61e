// RUN: split-file %s %t
// DEFINE: %{choose} = %S/Inputs/chain.mlir | neb-opt --neb-attach-loss --neb-choose-micro-batches
// RUN: cat %t/alone %t/offer %{choose} | FileCheck %t/alone
// RUN: cat %t/two %t/offer %{choose} | FileCheck %t/two

//--- offer
neb.schedule {micro_batches = 1}
neb.batching {micro_batches = 1, tokens = array<f64: 1024.0>, shares = array<f64: 1.0>}
neb.batching {micro_batches = 8, tokens = array<f64: 128.0>, shares = array<f64: 1.0>}
neb.batching {micro_batches = 512, tokens = array<f64: 2.0>, shares = array<f64: 1.0>}

//--- alone
// One cloud has no pipeline to fill.
// CHECK: neb.schedule {micro_batches = 1 :
neb.device @home data = owner

//--- two
// Too few leave the clouds idle, and each of too many reads all the weights.
// CHECK: neb.schedule {micro_batches = 8 :
// CHECK: neb.alternative "micro_batches" "1"
// CHECK: neb.alternative "micro_batches" "512"
neb.device @home data = owner
neb.device @far data = shared
neb.link @home, @far
