from ireefleet_workers.base.diagnostics import crash_frames

ABORT = """
 #0 0x7f42 llvm::sys::PrintStackTrace(llvm::raw_ostream&, int) Signals.cpp:0:0
 #3 0x7f42 (/lib/x86_64-linux-gnu/libc.so.6+0x3c050)
 #4 0x7f42 __pthread_kill_implementation ./nptl/./nptl/pthread_kill.c:44:76
 #6 0x7f42 abort ./stdlib/./stdlib/abort.c:81:7
 #7 0x7f42 (/venv/iree/compiler/_mlir_libs/libIREECompiler.so+0x57a0d46)
 #9 0x7f42 void llvm::function_ref<void ()>::callback_fn<mlir::PatternApplicator>(long)
#10 0x7f42 mlir::PatternApplicator::matchAndRewrite(mlir::Operation*)
#13 0x7f42 mlir::applyPatternsGreedily(mlir::Region&) GreedyPatternRewriteDriver.cpp:0:0
#14 0x7f42 mlir::torch::(anonymous namespace)::DecomposePass::runOnOperation() Decompose.cpp:0:0
"""


def test_a_crash_is_placed_in_the_compilers_own_code():
    assert crash_frames(ABORT) == ["mlir::torch::DecomposePass::runOnOperation"]
