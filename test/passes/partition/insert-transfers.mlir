// RUN: neb-opt %s --neb-insert-transfers | FileCheck %s

!t = tensor<4x4xf32>
neb.device @a data = owner
neb.device @b data = none
neb.device @c data = none
neb.link @a, @b
neb.link @b, @c
neb.route through [@a, @b, @c, @b, @a]
neb.variable weight @w in @a : !t

neb.graph train @g {
  %x = neb.input data "x" in @a : !t
  // CHECK: %[[MASK:.*]] = neb.input mask
  // CHECK: neb.transfer %[[MASK]] from @a to @b {exact,
  %mask = neb.input mask "mask" in @a : !t
  %w = neb.read @w : !t
  // No link joins a to c, so b passes on the copy that it has.
  // CHECK: %[[IN_A:.*]] = neb.matmul
  // CHECK-NEXT: %[[IN_B:.*]] = neb.transfer %[[IN_A]] from @a to @b {neb.place = #neb.place<1>
  // CHECK-NEXT: %[[IN_C:.*]] = neb.transfer %[[IN_B]] from @b to @c {neb.place = #neb.place<2>
  %0 = neb.matmul %x, %w : (!t, !t) -> !t
  // CHECK-NEXT: neb.binary mul %[[IN_B]]
  %1 = neb.binary mul %0, %mask {neb.place = #neb.place<1>} : !t
  // CHECK-NEXT: neb.gelu %[[IN_C]]
  %2 = neb.gelu %0 {neb.place = #neb.place<2>} : !t
  // A cloud's later segments use what it holds.
  // CHECK-NEXT: neb.silu %[[IN_B]]
  %3 = neb.silu %0 {neb.place = #neb.place<3>} : !t
  // CHECK-NEXT: neb.softmax %[[IN_A]]
  %4 = neb.softmax %0 {neb.place = #neb.place<4>} : !t
}
