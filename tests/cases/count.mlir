// Takes time in proportion to n, and gives the n-th value of a generator of random numbers.
func.func @main(%n: tensor<i64>) -> tensor<i32> {
  %empty = tensor.empty() : tensor<i32>
  %result = linalg.generic {
    indexing_maps = [affine_map<() -> ()>, affine_map<() -> ()>], iterator_types = []
  } ins(%n : tensor<i64>) outs(%empty : tensor<i32>) {
  ^bb0(%count: i64, %unused: i32):
    %zero = arith.constant 0 : index
    %one = arith.constant 1 : index
    %end = arith.index_cast %count : i64 to index
    %seed = arith.constant 1 : i32
    %factor = arith.constant 1664525 : i32
    %shift = arith.constant 13 : i32
    %last = scf.for %i = %zero to %end step %one iter_args(%x = %seed) -> i32 {
      %product = arith.muli %x, %factor : i32
      %high = arith.shrui %product, %shift : i32
      %next = arith.xori %product, %high : i32
      scf.yield %next : i32
    }
    linalg.yield %last : i32
  } -> tensor<i32>
  return %result : tensor<i32>
}
