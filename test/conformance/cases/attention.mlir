// Heads are split and joined by strides alone.
!rows = tensor<2x20x48xf32>
!split = tensor<2x20x3x16xf32>
!heads = tensor<2x3x20x16xf32>
!scores = tensor<2x3x20x20xf32>
func.func @heads_from_rows(%x: !rows, %mask: tensor<2x1x1x20xf32>)
    attributes {steps = 1, most_scratch = 0} {
  %split = neb.reshape %x : (!rows) -> !split
  %h = neb.transpose %split {permutation = array<i64: 0, 2, 1, 3>} : (!split) -> !heads
  %bias = neb.broadcast %mask : (tensor<2x1x1x20xf32>) -> !scores
  %y = neb.attention %h, %h, %h bias %bias {scale = 0.25} : (!heads, !heads, !heads, !scores) -> !heads
  %back = neb.transpose %y {permutation = array<i64: 0, 2, 1, 3>} : (!heads) -> !split
  %joined = neb.reshape %back : (!split) -> !rows
  return
}

func.func @dropout_and_bias_gradient(%g: !heads, %q: !heads, %k: !heads, %v: !heads,
                                     %bias: !scores, %keys: tensor<2xi32>) {
  %y = neb.attention %q, %k, %v bias %bias dropout %keys {scale = 0.25, rate = 0.3, stream = 7}
      : (!heads, !heads, !heads, !scores, tensor<2xi32>) -> !heads
  %d:4 = neb.attention_grad %g of %q, %k, %v bias %bias dropout %keys
      {scale = 0.25, causal, rate = 0.3, stream = 7}
      : (!heads, !heads, !heads, !heads, !scores, tensor<2xi32>) -> (!heads, !heads, !heads, !scores)
  %dk = neb.transpose %d#1 {permutation = array<i64: 0, 2, 1, 3>} : (!heads) -> !split
  %dv = neb.transpose %d#2 {permutation = array<i64: 0, 1, 3, 2>} : (!heads) -> tensor<2x3x16x20xf32>
  return
}

// Several tiles of queries, and no score matrix in scratch memory.
!long = tensor<1x2x150x8xf32>
func.func @causal_tiles(%g: !long, %q: !long, %k: !long, %v: !long, %keys: tensor<1xi32>)
    attributes {most_scratch = 16384} {
  %y = neb.attention %q, %k, %v dropout %keys {scale = 0.5, causal, rate = 0.1, stream = 1}
      : (!long, !long, !long, tensor<1xi32>) -> !long
  %d:3 = neb.attention_grad %g of %q, %k, %v {scale = 0.5, causal}
      : (!long, !long, !long, !long) -> (!long, !long, !long)
  return
}

!few = tensor<1x2x70x8xf32>
func.func @unequal_lengths(%long: !long, %few: !few, %g: !long, %h: !few) {
  %more_keys:3 = neb.attention_grad %h of %few, %long, %g {scale = 0.5, causal}
      : (!few, !few, !long, !long) -> (!few, !long, !long)
  %more_queries:3 = neb.attention_grad %g of %long, %few, %h {scale = 0.5, causal}
      : (!long, !long, !few, !few) -> (!long, !few, !few)
  %cross = neb.attention %long, %few, %h {scale = 0.5} : (!long, !few, !few) -> !long
  return
}

!one = tensor<2x3x1x16xf32>
func.func @one_key_or_one_query(%many: !heads, %one: !one, %keys: tensor<2xi32>) {
  %a = neb.attention %many, %one, %one dropout %keys {scale = 1.0, rate = 0.5}
      : (!heads, !one, !one, tensor<2xi32>) -> !heads
  %b = neb.attention %one, %many, %many {scale = 0.25} : (!one, !heads, !heads) -> !one
  return
}

// Rows that are masked whole give zeros, and finite gradients.
func.func @masked_rows(%x: !heads, %g: !heads, %seen: tensor<2x1x20x1xi1>) {
  %open = neb.constant dense<0.0> : !scores
  %shut = neb.constant dense<0xFF800000> : !scores
  %wide = neb.broadcast %seen : (tensor<2x1x20x1xi1>) -> tensor<2x3x20x20xi1>
  %bias = neb.select %wide, %open, %shut : !scores
  %y = neb.attention %g, %x, %x bias %bias {scale = 0.25} : (!heads, !heads, !heads, !scores) -> !heads
  %d:3 = neb.attention_grad %g of %g, %x, %x bias %bias {scale = 0.25}
      : (!heads, !heads, !heads, !heads, !scores) -> (!heads, !heads, !heads)
  return
}

// Six heads of queries on two of keys, which are never copied.
!six = tensor<2x6x20x16xf32>
!two = tensor<2x2x20x16xf32>
func.func @shared_keys(%q: !six, %k: !two, %v: !two) attributes {steps = 1, most_scratch = 0} {
  %y, %lse = neb.attention %q, %k, %v {scale = 0.25, causal}
      : (!six, !two, !two) -> (!six, tensor<2x2x6x20xf32>)
  return
}

func.func @capped_with_shared_keys(%g: !six, %q: !six, %k: !two, %v: !two,
                                   %bias: tensor<2x6x20x20xf32>) {
  %y = neb.attention %q, %k, %v bias %bias {scale = 0.5, cap = 2.0}
      : (!six, !two, !two, tensor<2x6x20x20xf32>) -> !six
  %d:4 = neb.attention_grad %g of %q, %k, %v bias %bias {scale = 0.5, cap = 2.0, window = 7}
      : (!six, !six, !two, !two, tensor<2x6x20x20xf32>) -> (!six, !six, !six, tensor<2x6x20x20xf32>)
  return
}

// Later tiles skip the first keys, and must find their own bias and dropout all the same.
!far = tensor<1x2x219x8xf32>
!square = tensor<1x2x219x219xf32>
func.func @windows(%g: !far, %q: !far, %k: !far, %v: !far, %mask: tensor<1x1x1x219xf32>,
                   %keys: tensor<1xi32>) {
  %bias = neb.broadcast %mask : (tensor<1x1x1x219xf32>) -> !square
  %y = neb.attention %q, %k, %v bias %bias dropout %keys
      {scale = 0.5, causal, window = 34, rate = 0.1} : (!far, !far, !far, !square, tensor<1xi32>) -> !far
  %d:3 = neb.attention_grad %g of %q, %k, %v bias %bias dropout %keys
      {scale = 0.5, causal, window = 33, rate = 0.1}
      : (!far, !far, !far, !far, !square, tensor<1xi32>) -> (!far, !far, !far)
  %both_ways:3 = neb.attention_grad %g of %q, %k, %v bias %bias {scale = 0.5, window = 18}
      : (!far, !far, !far, !far, !square) -> (!far, !far, !far)
  %itself = neb.attention %q, %k, %v {scale = 0.5, window = 1} : (!far, !far, !far) -> !far
  return
}

func.func @windows_of_unequal_lengths(%long: !long, %few: !few, %g: !long, %h: !few) {
  %more_keys:3 = neb.attention_grad %h of %few, %long, %g {scale = 0.5, window = 9}
      : (!few, !few, !long, !long) -> (!few, !long, !long)
  %more_queries:3 = neb.attention_grad %g of %long, %few, %h {scale = 0.5, causal, window = 9}
      : (!long, !long, !few, !few) -> (!long, !few, !few)
  return
}

// A row of huge scores has equal probabilities, which one number for its log-sum-exp would lose.
func.func @rows_of_the_lowest_score(%x: !heads, %g: !heads) {
  %bias = neb.constant dense<-1.0e30> : !scores
  %d:3 = neb.attention_grad %g of %x, %x, %x bias %bias {scale = 0.25}
      : (!heads, !heads, !heads, !heads, !scores) -> (!heads, !heads, !heads)
  return
}
