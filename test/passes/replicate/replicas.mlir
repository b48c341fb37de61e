// RUN: neb-opt %s --neb-split-backward --neb-slice-update | FileCheck %s

neb.device @home data = owner {replicas = 3}
neb.variable weight @w in @home : tensor<20x10xf32>
neb.variable accumulator @w.sum in @home {of = "w"} : tensor<20x10xf32>
neb.variable accumulator @v.sum in @home {of = "v"} : tensor<20x10xf32>

// The first gradient is complete, and can travel, before the second is begun.
// CHECK:      %[[HANDED:.*]] = neb.stage weight_gradient "back" in
// CHECK:        neb.unary exp
// CHECK-NEXT:   neb.accumulate {{.*}} to @v.sum
// CHECK:      neb.stage weight_gradient "back/1" in @home (%[[HANDED]]) {priority = 7
// CHECK:        neb.unary neg
// CHECK-NEXT:   neb.accumulate {{.*}} to @w.sum
neb.graph train @train {
  %x = neb.input data "x" in @home : tensor<20x10xf32>
  neb.stage weight_gradient "back" in @home (%x) {priority = 7} : (tensor<20x10xf32>) -> () {
  ^bb0(%given: tensor<20x10xf32>):
    %late = neb.unary exp %given : tensor<20x10xf32>
    %early = neb.unary neg %late : tensor<20x10xf32>
    neb.accumulate %late to @v.sum : tensor<20x10xf32>
    neb.accumulate %early to @w.sum : tensor<20x10xf32>
  }
}

// A third of 200 values is rounded up to 128. The whole accumulator is cleared afterwards.
// CHECK:      %[[TOKEN:.*]] = neb.stage update "update" in {{.*}}sliced
// CHECK:        neb.read @w.sum.slice : tensor<128xf32>
// CHECK:        neb.write {{.*}} to @w.slice : tensor<128xf32>
// CHECK:      neb.stage update "update/1" in @home (%[[TOKEN]])
// CHECK:        neb.write {{.*}} to @w.sum : tensor<20x10xf32>
neb.graph update @update {
  neb.stage update "update" in @home () : () -> () {
    %weight = neb.read @w : tensor<20x10xf32>
    %sum = neb.read @w.sum : tensor<20x10xf32>
    %next = neb.binary sub %weight, %sum : tensor<20x10xf32>
    neb.write %next to @w : tensor<20x10xf32>
    %zeros = neb.constant dense<0.0> : tensor<20x10xf32>
    neb.write %zeros to @w.sum : tensor<20x10xf32>
  }
}
