// RUN: neb-opt %s --neb-add-update | FileCheck %s
// RUN: grep -v "@first" %s | neb-opt --neb-add-update | FileCheck %s --check-prefix=IDLE

// In a chain of three clouds, the middle one passes the others' norms on.
neb.device @a data = owner
neb.device @b data = none
neb.device @c data = shared
neb.link @a, @b
neb.link @b, @c
neb.route through [@a, @b, @c]
neb.optimizer sgd {momentum = 0.9}

// Without its weight, the first cloud has no part in the update.
// IDLE-LABEL: neb.graph update @update
// IDLE-NOT: @a
// IDLE: neb.stage update "update.b" in @b
// IDLE-NOT: @a
neb.variable weight @first in @a : tensor<4xf32>
neb.variable accumulator @first.gradient.0 in @a {of = "first"} : tensor<4xf32>

// CHECK: neb.variable state @w.momentum_buffer in @b sharding sliced {of = "w"}
// CHECK-NOT: @frozen.
neb.variable weight @w in @b : tensor<4xf32>
neb.variable accumulator @w.gradient.1 in @b {of = "w"} : tensor<4xf32>
neb.variable frozen @frozen in @b : tensor<4xf32>

// CHECK: neb.variable accumulator @neb.loss_sum in @c
// CHECK: neb.accumulate {{.*}} to @neb.loss_sum {neb.place = #neb.place<2>
neb.graph train @g {
  %0 = neb.constant {neb.place = #neb.place<2>} dense<1.0> : tensor<f32>
  neb.output "loss_sum" %0 {neb.place = #neb.place<2>} : tensor<f32>
  neb.output "targets" %0 {neb.place = #neb.place<2>} : tensor<f32>
}

// CHECK-LABEL: neb.graph update @update
// CHECK:   neb.stage norm "norm.a" in @a
// CHECK:   neb.stage norm "relay.a.b" in @b
// CHECK:   neb.transfer {{.*}} from @b to @c
// CHECK:   neb.stage norm "norm.c" in @c
// CHECK:   neb.output "loss"
// CHECK:   neb.input setting "learning_rate" in @b
// CHECK:   neb.stage update "update.b" in @b
// CHECK:     neb.write {{.*}} to @w.momentum_buffer
// CHECK:     neb.write {{.*}} to @w :
// CHECK:     %[[ZEROS:.*]] = neb.constant dense<0.0{{.*}}> : tensor<4xf32>
// CHECK:     neb.write %[[ZEROS]] to @w.gradient.1
// CHECK:   neb.output "gradient_norm"
