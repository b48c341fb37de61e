// The custom and the generic form both read back as what was printed.
// RUN: neb-opt %s -o %t.first
// RUN: neb-opt %t.first --mlir-print-op-generic | neb-opt -o %t.second
// RUN: diff %t.first %t.second
// RUN: FileCheck %s < %t.second

!m = tensor<2x4xf32>
!v = tensor<4xf32>
!i = tensor<2xi32>
!h = tensor<2x1x3x4xf32>

// CHECK: neb.device @home data = owner
neb.device @home data = owner {threads = 2}
neb.device @"far away" data = shared {memory = 1024, target = "x86-64-v3"}
// CHECK: neb.link @home, @"far away" {bandwidth = 1.000000e+07 : f64, codecs = #neb.codecs<forward = "fp16(svd(0.6))">
neb.link @home, @"far away" {bandwidth = 1.0e7, rtt = 0.05, codecs = #neb.codecs<forward = "fp16(svd(0.6))">}
neb.route through [@home, @"far away"] cuts ["layer.3"]
neb.loss output "loss"
neb.optimizer sgd {momentum = 0.9}
neb.schedule {micro_batches = 8, in_flight = 4}
neb.variable weight @w in @home : !v
neb.variable accumulator @g in @home {of = "w"} : !v

// CHECK-LABEL: neb.graph forward @tensors
neb.graph forward @tensors attributes {rows = 2, lengths = {sequence = 4}} {
  %x = neb.input data "x" : !m
  %i = neb.input mask "i" {limit = 4} : !i
  %h = neb.input data "h" : !h
  %w = neb.read @w : !v
  %0 = neb.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %1 = neb.iota {axis = 1} : !m
  // CHECK: neb.unary tanh %{{.*}} : tensor<2x4xf32>
  %2 = neb.unary tanh %x : !m
  %3 = neb.binary pow %x, %1 : !m
  %4 = neb.compare lt %x, %1 : !m
  %5 = neb.select %4, %2, %3 : !m
  %6 = neb.convert %4 : (tensor<2x4xi1>) -> !m
  %7 = neb.reshape %w : (!v) -> tensor<1x4xf32>
  %8 = neb.broadcast %7 : (tensor<1x4xf32>) -> !m
  %9 = neb.transpose %x {permutation = array<i64: 1, 0>} : (!m) -> tensor<4x2xf32>
  %10 = neb.slice %w {starts = array<i64: 1>, steps = array<i64: 2>} : (!v) -> tensor<2xf32>
  %11 = neb.pad %10 {starts = array<i64: 1>, steps = array<i64: 2>} : (tensor<2xf32>) -> !v
  %12 = neb.concat %0, %10 {axis = 0} : (tensor<2xf32>, tensor<2xf32>) -> !v
  %13 = neb.gather %x, %i {axis = 0, padding_index = 1} : (!m, !i) -> !m
  %14 = neb.scatter max %x, %i, %13 {axis = 0} : (!m, !i, !m) -> !m
  %15 = neb.reduce sum %x {axes = array<i64: 0>} : (!m) -> tensor<1x4xf32>
  %16 = neb.cumsum %x {axis = 1, reverse} : !m
  %17 = neb.matmul %x, %x {transpose_rhs} : (!m, !m) -> tensor<2x2xf32>
  %18 = neb.gelu %x {approximate} : !m
  %19 = neb.silu %x : !m
  %20 = neb.softmax %x : !m
  %21 = neb.layer_norm %x, %w, %w {epsilon = 1.0e-5} : (!m, !v, !v) -> !m
  %22 = neb.rms_norm %x, %w {epsilon = 1.0e-5} : (!m, !v) -> !m
  %23 = neb.argmax %x {axis = 1} : (!m) -> tensor<2x1xi64>
  %24 = neb.cross_entropy %x, %i : (!m, !i) -> tensor<2xf32>
  %25 = neb.dropout %x, %i {rate = 0.1, stream = 3} : (!m, !i) -> !m
  // CHECK: neb.attention %{{.*}} dropout %{{.*}} {causal,
  %26 = neb.attention %h, %h, %h dropout %i {scale = 0.5, causal, rate = 0.1} : (!h, !h, !h, !i) -> !h
  %27:3 = neb.attention_grad %26 of %h, %h, %h {scale = 0.5} : (!h, !h, !h, !h) -> (!h, !h, !h)
  %28 = neb.narrow %x : (!m) -> tensor<2x4xf16>
  %step = neb.constant dense<0.125> : tensor<f32>
  %29:2 = neb.quantize %x, %step, %i : (!m, tensor<f32>, !i) -> (tensor<2x4xi8>, tensor<2x1xbf16>)
  %bytes = neb.constant dense<0> : tensor<2x18xi8>
  %unpacked = neb.unpack %bytes {bits = 4 : i32} : (tensor<2x18xi8>) -> tensor<2x32xf32>
  %30 = neb.dequantize %29#0, %29#1 : (tensor<2x4xi8>, tensor<2x1xbf16>) -> !m
  %31 = neb.reshape %x : (!m) -> tensor<1x2x4xf32>
  %32:3 = neb.svd %31 : (tensor<1x2x4xf32>) -> (tensor<1x2x1xf32>, tensor<1x1xf32>, tensor<1x1x4xf32>)
  neb.output "y" %5 : !m
}

// CHECK-LABEL: neb.graph train @stages
neb.graph train @stages {
  %x = neb.input data "x" in @home : !v
  // CHECK: neb.stage forward "first" in @home (%{{.*}}) {priority = 2 : i64}
  %0 = neb.stage forward "first" in @home (%x) {priority = 2} : (!v) -> !v {
  ^bb0(%a: !v):
    neb.accumulate %a to @g : !v
    neb.write %a to @w : !v
    neb.yield %a : !v
  }
  // CHECK: neb.transfer %{{.*}} from @home to @"far away" {exact}
  %1 = neb.transfer %0 from @home to @"far away" {exact} : !v
}
