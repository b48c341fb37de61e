// RUN: neb-opt %s --neb-split-devices | neb-opt --neb-split-devices | FileCheck %s

// Only the first device owns the data, but the others may see it.
// CHECK:      neb.cloud @home data = owner {threads = 3
// CHECK-NEXT: neb.cloud @home.1 data = shared {site = @home, threads = 3
// CHECK-NEXT: neb.link @home, @home {backward = "none", forward = "none"}
neb.cloud @home data = owner {devices = 2, threads = 3}
// CHECK-NEXT: neb.cloud @far data = none
// CHECK-NEXT: neb.cloud @far.1 data = none
// CHECK-NEXT: neb.cloud @far.2 data = none
// CHECK-NEXT: neb.link @far, @far
// CHECK-NEXT: neb.link @home, @far
neb.cloud @far data = none {devices = 3}
neb.link @home, @far
