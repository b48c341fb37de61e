// RUN: split-file %s %t
// RUN: cat %t/shared %t/eight %S/Inputs/chain.mlir | neb-opt --neb-attach-loss --neb-plan | FileCheck %t/shared
// RUN: cat %t/unequal %t/eight %S/Inputs/chain.mlir | neb-opt --neb-attach-loss --neb-plan | FileCheck %t/unequal
// RUN: cat %t/private %t/eight %S/Inputs/chain.mlir | neb-opt --neb-attach-loss --neb-plan | FileCheck %t/private
// RUN: cat %t/slow %t/eight %S/Inputs/chain.mlir | neb-opt --neb-attach-loss --neb-plan | FileCheck %t/slow
// RUN: cat %t/pinned %t/eight %S/Inputs/chain.mlir | neb-opt --neb-attach-loss --neb-plan | FileCheck %t/pinned
// RUN: cat %t/chain %t/eight %S/Inputs/chain.mlir | neb-opt --neb-attach-loss --neb-plan | FileCheck %t/chain
// RUN: cat %t/misspelt %t/eight %S/Inputs/chain.mlir | not neb-opt --neb-attach-loss --neb-plan 2>&1 | FileCheck %t/misspelt
// RUN: cat %t/disordered %t/eight %S/Inputs/chain.mlir | not neb-opt --neb-attach-loss --neb-plan 2>&1 | FileCheck %t/disordered
// RUN: cat %t/early %t/eight %S/Inputs/chain.mlir | not neb-opt --neb-attach-loss --neb-plan 2>&1 | FileCheck %t/early
// RUN: cat %t/crowded %t/eight %S/Inputs/chain.mlir | not neb-opt --neb-attach-loss --neb-plan 2>&1 | FileCheck %t/crowded
// RUN: cat %t/stranded %t/eight %S/Inputs/chain.mlir | not neb-opt --neb-attach-loss --neb-plan 2>&1 | FileCheck %t/stranded
// RUN: cat %t/foreign %t/eight %S/Inputs/chain.mlir | not neb-opt --neb-attach-loss --neb-plan 2>&1 | FileCheck %t/foreign
// RUN: cat %t/partial %t/eight %S/Inputs/chain.mlir | not neb-opt --neb-attach-loss --neb-plan 2>&1 | FileCheck %t/partial
// RUN: cat %t/unlinked %t/eight %S/Inputs/chain.mlir | not neb-opt --neb-attach-loss --neb-plan 2>&1 | FileCheck %t/unlinked

//--- eight
neb.schedule {micro_batches = 8}

//--- shared
// Equal clouds take equal shares, and the loss stays where the model ends.
// CHECK: neb.route through [@home, @far] cuts ["layer.2"]
neb.device @home data = owner {threads = 1}
neb.device @far data = shared {threads = 1}
neb.link @home, @far

//--- unequal
// A cloud three times as fast takes three layers of four.
// CHECK: neb.route through [@home, @far] cuts ["layer.1"]
neb.device @home data = owner {threads = 1}
neb.device @far data = shared {threads = 3}
neb.link @home, @far

//--- private
// The labels stay home, so the route comes back, and before the last layer.
// CHECK: neb.route through [@home, @far, @home] cuts ["layer.2", "head"]
neb.device @home data = owner {threads = 1}
neb.device @far data = none {threads = 1}
neb.link @home, @far

//--- slow
// However slow its link, a listed cloud works.
// CHECK: neb.route through [@home, @far] cuts ["layer.2"]
neb.device @home data = owner {threads = 1}
neb.device @far data = shared {threads = 1}
neb.link @home, @far {bandwidth = 1.0e8}

//--- pinned
// The job's cut stands, and the other is chosen.
// CHECK: neb.route through [@home, @far, @home] cuts ["layer.3", "head"]
neb.device @home data = owner {threads = 1}
neb.device @far data = none {threads = 1}
neb.link @home, @far
neb.route cuts ["layer.3"]

//--- chain
// The way home leads through the middle cloud, which takes no weights on it.
// CHECK: neb.route through [@home, @far, @end, @far, @home] cuts ["layer.1", "layer.2", "", "head"]
neb.device @home data = owner {threads = 1}
neb.device @far data = none {threads = 1}
neb.link @home, @far
neb.device @end data = none {threads = 2}
neb.link @far, @end

//--- misspelt
// CHECK: error: cut "layr.2" selects no weight; did you mean "layer.2"?
neb.device @home data = owner {threads = 1}
neb.device @far data = none {threads = 1}
neb.link @home, @far
neb.route cuts ["layr.2"]

//--- disordered
// CHECK: error: cut "layer.1" selects no weight after the cut before it
neb.device @home data = owner {threads = 1}
neb.device @far data = none {threads = 1}
neb.link @home, @far
neb.route cuts ["layer.2", "layer.1"]

//--- crowded
// CHECK: error: there are 2 cuts, but a route of 2 segments has room for 1
neb.device @home data = owner {threads = 1}
neb.device @far data = shared {threads = 1}
neb.link @home, @far
neb.route through [@home, @far] cuts ["layer.1", "layer.2"]

//--- stranded
// CHECK: error: the route ends in cloud "far", which needs "labels", but the data may not go there
neb.device @home data = owner {threads = 1}
neb.device @far data = none {threads = 1}
neb.link @home, @far
neb.route through [@home, @far]

//--- foreign
// CHECK: error: the route must start in cloud "home", which owns the data
neb.device @home data = owner {threads = 1}
neb.device @far data = none {threads = 1}
neb.link @home, @far
neb.route through [@far, @home]

//--- partial
// CHECK: error: the route leaves out cloud "far"
neb.device @home data = owner {threads = 1}
neb.device @far data = none {threads = 1}
neb.link @home, @far
neb.route through [@home]

//--- unlinked
// CHECK: error: no chain of links joins cloud "end" to "home"
neb.device @home data = owner {threads = 1}
neb.device @far data = none {threads = 1}
neb.link @home, @far
neb.device @end data = none

//--- early
// CHECK: error: cloud "far" cannot start at weight "layer.0", whose layer needs raw data
neb.device @home data = owner
neb.device @far data = none
neb.link @home, @far
neb.route cuts ["layer.0"]
