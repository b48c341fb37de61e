// DEFINE: %{exchange} = cat %s %t | neb-opt --neb-exchange-updates --neb-verify-placement
// RUN: echo 'neb.exchange' > %t && %{exchange} | FileCheck %s
// RUN: echo 'neb.exchange {sync_every = 50}' > %t && %{exchange} | FileCheck %s --check-prefix=OUTER

neb.device @a data = owner
neb.device @b data = owner
neb.link @a, @b {codecs = #neb.codecs<backward = "fp16">}
neb.variable weight @w_a in @a {stored_name = "w"} : tensor<4x32xf32>
neb.variable weight @w_b in @b {stored_name = "w"} : tensor<4x32xf32>
neb.variable accumulator @sum_a in @a {of = "w"} : tensor<4x32xf32>
neb.variable accumulator @sum_b in @b {of = "w"} : tensor<4x32xf32>
neb.graph update @update {}

// Each cloud restores its own gradient too, and both add them in one order.
// CHECK: %[[A:.*]] = neb.stage norm "send.a"
// CHECK: %[[A_IN_B:.*]] = neb.transfer %[[A]] from @a to @b {{.*}}xf16>
// CHECK: %[[B:.*]] = neb.stage norm "send.b"
// CHECK: %[[B_IN_A:.*]] = neb.transfer %[[B]] from @b to @a
// CHECK: neb.stage norm "merge.a" in @a (%[[A]], %[[B_IN_A]])
// CHECK:   neb.write {{.*}} to @sum_a
// CHECK: neb.stage norm "merge.b" in @b (%[[A_IN_B]], %[[B]])
// CHECK: neb.graph update @update

// OUTER: neb.graph update @anchor attributes {first_step = 1
// OUTER: neb.graph update @update
// OUTER: neb.graph update @exchange attributes {period = 50
// OUTER: neb.stage norm "merge.a"
// OUTER:   neb.write %[[SYNCED:.*]] to @"w.anchor@a"
// OUTER:   neb.write %[[SYNCED]] to @w_a
