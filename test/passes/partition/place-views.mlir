// RUN: neb-opt %s --neb-place | FileCheck %s

!t = tensor<4x4xf32>
!row = tensor<1x4xf32>
neb.device @home data = owner
neb.device @far data = shared
neb.link @home, @far
neb.route through [@home, @far] cuts ["second"]
neb.variable weight @first : !t
neb.variable weight @second : !t

// CHECK-LABEL: neb.graph train @whole_crosses_too
neb.graph train @whole_crosses_too {
  %x = neb.input data "x" : !t
  %first = neb.read @first : !t
  %second = neb.read @second : !t
  %0 = neb.matmul %x, %first : (!t, !t) -> !t
  // CHECK: neb.slice {{.*}}neb.place = #neb.place<1>
  %1 = neb.slice %0 {starts = array<i64: 0, 0>, steps = array<i64: 1, 1>} : (!t) -> !row
  %2 = neb.matmul %0, %second : (!t, !t) -> !t
  %3 = neb.matmul %1, %2 : (!row, !t) -> !row
  neb.output "y" %3 : !row
}

// CHECK-LABEL: neb.graph train @only_the_part_crosses
neb.graph train @only_the_part_crosses {
  %x = neb.input data "x" : !t
  %first = neb.read @first : !t
  %second = neb.read @second : !t
  %0 = neb.matmul %x, %first : (!t, !t) -> !t
  // CHECK: neb.slice {{.*}}neb.place = #neb.place<0>
  %1 = neb.slice %0 {starts = array<i64: 0, 0>, steps = array<i64: 1, 1>} : (!t) -> !row
  %2 = neb.matmul %1, %second : (!row, !t) -> !row
  neb.output "y" %2 : !row
}
