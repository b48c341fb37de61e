// RUN: split-file %s %t
// DEFINE: %{plan} = %S/Inputs/chain.mlir | neb-opt --neb-attach-loss --neb-plan
// RUN: cat %t/fast %{plan} | FileCheck %t/fast
// RUN: cat %t/medium %{plan} | FileCheck %t/medium
// RUN: cat %t/slow %{plan} | FileCheck %t/slow
// RUN: cat %t/distant %{plan} | FileCheck %t/distant
// RUN: cat %t/tight %{plan} | FileCheck %t/tight
// RUN: cat %t/baseline %{plan} | FileCheck %t/baseline
// RUN: cat %t/pinned %{plan} | FileCheck %t/pinned
// RUN: cat %t/order %{plan} | FileCheck %t/order
// RUN: cat %t/devices %{plan} | FileCheck %t/devices

//--- fast
// A link that hides by itself takes no codec.
// CHECK: neb.link {{.*}}#neb.codecs<forward = "none", backward = "none">
neb.device @home data = owner {threads = 1}
neb.device @far data = shared {threads = 1}
neb.link @home, @far {bandwidth = 1.0e11}
neb.schedule {micro_batches = 16}

//--- medium
// It takes no more than hides the link.
// CHECK: neb.link {{.*}}codecs = #neb.codecs<forward = "{{bf16|int8}}"
neb.device @home data = owner {threads = 1}
neb.device @far data = shared {threads = 1}
neb.link @home, @far {bandwidth = 4.0e8}
neb.schedule {micro_batches = 16}

//--- slow
// It stops at the last safe codec, and says that one cloud would be faster if it had the memory.
// CHECK: neb.link {{.*}}forward = "int{{[345]}}"
// CHECK: neb.alternative "fewer clouds" "home" {drawback = "it does not fit"
neb.device @home data = owner {threads = 1, memory = 7000000}
neb.device @far data = shared {threads = 1}
neb.link @home, @far {bandwidth = 1.0e6}
neb.schedule {micro_batches = 16}

//--- distant
// A long round trip has every micro-batch under way.
// CHECK: neb.device @home {{.*}}in_flight = 16
neb.device @home data = owner {threads = 1}
neb.device @far data = shared {threads = 1}
neb.link @home, @far {rtt = 0.5}
neb.schedule {micro_batches = 16}

//--- tight
// A small cloud gets fewer layers than its speed suggests.
// CHECK: cuts ["layer.3"]
neb.device @home data = owner {threads = 1}
neb.device @far data = shared {threads = 1, memory = 4500000}
neb.link @home, @far
neb.schedule {micro_batches = 16}

//--- baseline
// CHECK: neb.device @home {{.*}}in_flight = 2
// CHECK: neb.device @far {{.*}}in_flight = 1
neb.device @home data = owner {threads = 1}
neb.device @far data = shared {threads = 1}
neb.link @home, @far
neb.schedule one_forward_one_backward {micro_batches = 16}

//--- pinned
// CHECK: neb.device @home {{.*}}in_flight = 3 : i64, recompute
neb.device @home data = owner {threads = 1}
neb.device @far data = shared {threads = 1}
neb.link @home, @far
neb.schedule {micro_batches = 16, in_flight = 3, recompute = true}

//--- order
// The route avoids the slow link, though that puts the clouds out of their listed order.
// CHECK: neb.route through [@home, @second, @first]
neb.device @home data = owner
neb.device @first data = shared
neb.device @second data = shared
neb.link @home, @first {bandwidth = 1.0e6}
neb.link @home, @second
neb.link @first, @second
neb.schedule {micro_batches = 16}

//--- devices
// CHECK: neb.route through [@home, @home.1, @far, @far.1] cuts ["layer.1", "layer.2", "layer.3"]
neb.device @home data = owner {threads = 1}
neb.device @home.1 data = shared {threads = 1, cloud = @home}
neb.link @home, @home
neb.device @far data = shared {threads = 1}
neb.device @far.1 data = shared {threads = 1, cloud = @far}
neb.link @far, @far
neb.link @home, @far
neb.schedule {micro_batches = 16}
