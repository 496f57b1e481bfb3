// A planted fault of the compiler: each sine of a tensor becomes a cosine.
pdl.pattern @swap_sine : benefit(1) {
  %type = pdl.type
  %x = pdl.operand
  %sine = pdl.operation "math.sin"(%x : !pdl.value) -> (%type : !pdl.type)
  pdl.rewrite %sine {
    %cosine = pdl.operation "math.cos"(%x : !pdl.value) -> (%type : !pdl.type)
    pdl.replace %sine with %cosine
  }
}
