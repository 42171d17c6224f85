//! `cp.async`: a unit copies a line from global to shared memory, and waits for its copies in groups.

use cubecl::intrinsic;
use cubecl::ir::dialect::barrier::CopyAsyncOp;
use cubecl::prelude::barrier::copy_async;
use cubecl::prelude::*;

/// Copies the first line of `source`.
#[cube]
pub fn copy_line<S: Numeric, V: Size>(source: &[Vector<S, V>], target: &mut [Vector<S, V>]) {
    let width = V::value().comptime();
    copy_async(source, target, comptime![width as u32]);
}

/// Reads only the first `count` elements, and fills the line up with zeros.
#[cube]
pub fn copy_first<S: Numeric, V: Size>(source: &[Vector<S, V>], count: usize, target: &mut [Vector<S, V>]) {
    let bytes = S::size().comptime();
    copy_bytes(source, target, (count * bytes) as u32);
}

/// Makes a group of the copies since the last one.
#[cube]
pub fn commit_copies() {
    gpu_asm!("cp.async.commit_group;", options(explicit_mem, writes_address_space shared));
}

/// Returns once all groups have landed, but for the latest `pending`.
#[cube]
pub fn wait_for_copies(#[comptime] pending: usize) {
    gpu_asm!("cp.async.wait_group {pending};", pending = const pending, options(explicit_mem, writes_address_space shared));
}

/// CubeCL's `copy_async_checked` passes the length as an index, which the assembler refuses if that has 64 bits.
#[cube]
#[allow(unused_variables, reason = "the body exists only when the kernel expands")]
fn copy_bytes<T: CubePrimitive>(source: &[T], target: &mut [T], bytes: u32) {
    intrinsic!(|scope| {
        // SAFETY: both pointers are to expansions, which live as long as the scope.
        let [from, to] =
            [source, &*target].map(|it| unsafe { *it.__expand_as_ptr_unchecked_method(scope) }.value(scope));
        let (bytes, line) = (bytes.read_value(scope), T::__expand_size(scope));
        scope.register(&CopyAsyncOp::new(scope.ctx_mut(), from, to, bytes, line, true));
    })
}
