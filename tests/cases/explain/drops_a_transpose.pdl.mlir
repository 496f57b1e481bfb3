// A planted fault of the compiler: a transpose is dropped, but only when it follows a product.
pdl.pattern @drop_transpose : benefit(1) {
  %type = pdl.type
  %operands = pdl.operands
  %product = pdl.operation "linalg.matmul"(%operands : !pdl.range<value>) -> (%type : !pdl.type)
  %value = pdl.result 0 of %product
  %destination = pdl.operand
  %transpose = pdl.operation "linalg.transpose"(%value, %destination : !pdl.value, !pdl.value) -> (%type : !pdl.type)
  pdl.rewrite %transpose {
    pdl.replace %transpose with (%value : !pdl.value)
  }
}
