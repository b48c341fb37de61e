// RUN: neb-opt --neb-lora --split-input-file --verify-diagnostics %s | FileCheck %s

// By default every linear layer but the last is adapted, and all else is frozen.
// CHECK-NOT: neb.lora
// CHECK: neb.variable frozen @up.weight
// CHECK-NEXT: neb.variable weight @up.weight.lora_A {{.*}}uniform = 2.500000e-01 : f64} : tensor<2x16xf32>
// CHECK-NEXT: neb.variable weight @up.weight.lora_B {{.*}}uniform = 0.000000e+00 : f64} : tensor<8x2xf32>
// CHECK-NEXT: neb.variable frozen @head.weight
// CHECK-NEXT: neb.graph
// CHECK: %[[X:.*]] = neb.input data "x"
// CHECK: %[[BASE:.*]] = neb.matmul %[[X]]
// CHECK: %[[A:.*]] = neb.read @up.weight.lora_A
// CHECK: %[[NARROW:.*]] = neb.matmul %[[X]], %[[A]] {transpose_rhs}
// CHECK: neb.constant dense<3.000000e+00>
// CHECK: %[[SCALED:.*]] = neb.binary mul %[[NARROW]]
// CHECK: %[[WIDE:.*]] = neb.matmul %[[SCALED]]
// CHECK: %[[SUM:.*]] = neb.binary add %[[BASE]], %[[WIDE]]
// CHECK: neb.matmul %[[SUM]]
module {
  neb.lora {rank = 2, alpha = 6.0}
  neb.variable weight @up.weight : tensor<8x16xf32>
  neb.variable weight @head.weight : tensor<3x8xf32>
  neb.graph forward @main attributes {rows = 4} {
    %x = neb.input data "x" : tensor<4x16xf32>
    %up = neb.read @up.weight : tensor<8x16xf32>
    %head = neb.read @head.weight : tensor<3x8xf32>
    %h = neb.matmul %x, %up {transpose_rhs} : (tensor<4x16xf32>, tensor<8x16xf32>) -> tensor<4x8xf32>
    %y = neb.matmul %h, %head {transpose_rhs} : (tensor<4x8xf32>, tensor<3x8xf32>) -> tensor<4x3xf32>
    neb.output "y" %y : tensor<4x3xf32>
  }
}

// -----

// A weight stored as [inputs, outputs] gets transposed factors, and dropout sees whole rows.
// CHECK: neb.variable weight @proj.weight.lora_A_T {{.*}} : tensor<16x2xf32>
// CHECK: neb.variable weight @proj.weight.lora_B_T {{.*}} : tensor<2x8xf32>
// CHECK: neb.variable weight @proj.bias
// CHECK: neb.dropout {{.*}}rate = 1.000000e-01{{.*}} -> tensor<4x5x16xf32>
module {
  neb.lora {rank = 2, alpha = 2.0, dropout = 0.1, targets = ["proj"], also_train = ["bias"]}
  neb.variable weight @proj.weight : tensor<16x8xf32>
  neb.variable weight @proj.bias : tensor<8xf32>
  neb.graph forward @main attributes {rows = 4} {
    %rows = neb.input data "x" : tensor<4x5x16xf32>
    %x = neb.reshape %rows : (tensor<4x5x16xf32>) -> tensor<20x16xf32>
    %w = neb.read @proj.weight : tensor<16x8xf32>
    %y = neb.matmul %x, %w : (tensor<20x16xf32>, tensor<16x8xf32>) -> tensor<20x8xf32>
    neb.output "y" %y : tensor<20x8xf32>
  }
}

// -----

// Merging an adapter into a tied head would change the embedding too.
module {
  // expected-error @+1 {{the pattern "tied" of lora.targets selects no linear layer with a weight of its own}}
  neb.lora {rank = 2, alpha = 2.0, targets = ["tied"]}
  neb.variable weight @tied.weight : tensor<9x8xf32>
  neb.graph forward @main attributes {rows = 4} {
    %ids = neb.input data "ids" : tensor<4xi64>
    %w = neb.read @tied.weight : tensor<9x8xf32>
    %h = neb.gather %w, %ids {axis = 0} : (tensor<9x8xf32>, tensor<4xi64>) -> tensor<4x8xf32>
    %y = neb.matmul %h, %w {transpose_rhs} : (tensor<4x8xf32>, tensor<9x8xf32>) -> tensor<4x9xf32>
    neb.output "y" %y : tensor<4x9xf32>
  }
}

// -----

module {
  // expected-error @+1 {{lora finds no linear layer to adapt}}
  neb.lora {rank = 2, alpha = 2.0}
  neb.variable weight @scale : tensor<8xf32>
}

// -----

// Positions come first here, and as many as there are rows. Each row still draws from its own key.
// CHECK-LABEL: neb.graph forward @positions_first
// CHECK: neb.transpose
// CHECK: %[[BY_ROW:.*]] = neb.transpose {{.*}}array<i64: 1, 0, 2>
// CHECK: neb.dropout %[[BY_ROW]]
module {
  neb.lora {rank = 2, alpha = 2.0, dropout = 0.1, targets = ["w"]}
  neb.variable weight @w : tensor<16x8xf32>
  neb.graph forward @positions_first attributes {rows = 4} {
    %rows = neb.input data "x" : tensor<4x4x16xf32>
    %x = neb.transpose %rows {permutation = array<i64: 1, 0, 2>} : (tensor<4x4x16xf32>) -> tensor<4x4x16xf32>
    %w = neb.read @w : tensor<16x8xf32>
    %y = neb.matmul %x, %w : (tensor<4x4x16xf32>, tensor<16x8xf32>) -> tensor<4x4x8xf32>
    neb.output "y" %y : tensor<4x4x8xf32>
  }
}
