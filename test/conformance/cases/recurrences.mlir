!factors = tensor<3x4x6x6xf32>
!terms = tensor<3x4x6x10xf32>
neb.variable accumulator @sum : !terms

func.func @matrix_scan(%f: !factors {draw.range = array<f64: -0.4, 0.4>}, %t: !terms) {
  %on = neb.matrix_scan %f, %t : (!factors, !terms) -> !terms
  %back = neb.matrix_scan %f, %t {reverse} : (!factors, !terms) -> !terms
  return
}

// These calls work in place, and so cannot add to what their output holds.
func.func @accumulated(%f: !factors {draw.range = array<f64: -0.4, 0.4>}, %t: !terms) {
  %on = neb.matrix_scan %f, %t : (!factors, !terms) -> !terms
  neb.accumulate %on to @sum : !terms
  return
}

// Several chunks, of which the last is not full.
!keys = tensor<2x2x75x8xf32>
!values = tensor<2x2x75x12xf32>
!each = tensor<2x2x75x1xf32>
func.func @gated_delta(%g: !values, %q: !keys, %k: !keys {draw.range = array<f64: -0.5, 0.5>},
                       %v: !values, %decay: !each {draw.range = array<f64: -0.6, 0.0>},
                       %strength: !each {draw.range = array<f64: 0.0, 1.0>})
    attributes {tolerance = 1.0e-4} {
  %y = neb.gated_delta %q, %k, %v, %decay, %strength
      : (!keys, !keys, !values, !each, !each) -> !values
  %d:5 = neb.gated_delta_grad %g, %q, %k, %v, %decay, %strength
      : (!values, !keys, !keys, !values, !each, !each) -> (!keys, !keys, !values, !each, !each)
  return
}

// A state that is forgotten at once must not overflow.
func.func @steep_decay(%q: !keys, %k: !keys {draw.range = array<f64: -0.5, 0.5>}, %v: !values,
                       %decay: !each {draw.range = array<f64: -20.0, 0.0>},
                       %strength: !each {draw.range = array<f64: 0.0, 1.0>})
    attributes {tolerance = 2.0e-4} {
  %y = neb.gated_delta %q, %k, %v, %decay, %strength
      : (!keys, !keys, !values, !each, !each) -> !values
  return
}
