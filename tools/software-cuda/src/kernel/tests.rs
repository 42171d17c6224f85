//! Small kernels, each beside the one edit that breaks it.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Geometry, Launch, build};
use crate::finding::Kind;
use crate::machine::GlobalMemory;
use crate::ptx::parse;

const SHARED_BYTES: usize = 4096;

/// Runs one block. `%t` is the thread and `%own` its word of `tile`. It ends by storing `%r0` to its word, `%out`.
fn run(threads: u32, body: &str) -> Result<Vec<u32>, Kind> {
    let text: Arc<str> = format!(
        ".version 9.0\n.target sm_90a\n.extern .shared .align 1024 .b8 tile[];
        .entry test(.param .u64 result) {{
            .reg .b32 %t, %own, %r<8>; .reg .b64 %out, %d<2>; .reg .b16 %h; .reg .pred %p;
            mov.u32 %t, %tid.x; mad.lo.u32 %own, %t, 4, tile;
            ld.param.u64 %out, [result]; mad.wide.u32 %out, %t, 4, %out;
            {body}
            st.global.u32 [%out], %r0;
        }}"
    )
    .into();
    let module = parse(&text).unwrap();
    let kernel = build(&text, &module, &module.functions[0], &HashMap::new()).map_err(|_| Kind::Unsupported)?;
    let (mut global, bytes) = (GlobalMemory::default(), 4 * threads as usize);
    let result = global.allocate(0, bytes).unwrap();
    let geometry = Geometry { grid: [1; 3], block: [threads, 1, 1], dynamic_shared_bytes: SHARED_BYTES };
    let launch = Launch::new(Arc::new(kernel), geometry, SHARED_BYTES, result.to_le_bytes().into()).unwrap();
    match launch.run(0, &mut global, false).failure {
        Some(finding) => Err(finding.kind),
        None => {
            Ok(global.bytes(0, result, bytes).unwrap().as_chunks().0.iter().map(|&it| u32::from_le_bytes(it)).collect())
        }
    }
}

fn broken(threads: u32, body: &str, old: &str, new: &str) -> Option<Kind> {
    assert!(body.contains(old), "the kernel has no `{old}`");
    run(threads, &body.replace(old, new)).err()
}

#[test]
fn an_exchange_through_shared_memory_needs_its_barrier_and_its_bounds() {
    let body = "st.shared.u32 [%own], %t; bar.sync 0; xor.b32 %r1, %own, 128; ld.shared.u32 %r0, [%r1];";
    assert_eq!(run(64, body), Ok((0..64).map(|thread| thread ^ 32).collect()));
    assert_eq!(broken(64, body, "[%r1];", "[%r1]; st.shared.u32 [%own], 7;"), Some(Kind::Race));
    assert_eq!(broken(64, body, "[%r1]", "[%r1+256]"), Some(Kind::UnwrittenRead));
    assert_eq!(broken(64, body, "[%r1]", "[%r1+4096]"), Some(Kind::OutOfBounds));
    assert_eq!(broken(64, body, "[%r1]", "[%r1+2]"), Some(Kind::Misaligned));
    assert_eq!(broken(64, body, "bar.sync 0", "bar.sync 0, 96"), Some(Kind::Deadlock));
}

#[test]
fn threads_may_store_one_value_side_by_side_but_not_two() {
    let body = "st.shared.u32 [tile], 5; bar.sync 0; ld.shared.u32 %r0, [tile];";
    assert_eq!(run(64, body), Ok(vec![5; 64]));
    assert_eq!(broken(64, body, "5", "%t"), Some(Kind::Race));
}

#[test]
fn a_global_access_stays_within_its_allocation() {
    assert_eq!(run(32, "ld.global.u32 %r0, [%out+4];"), Err(Kind::OutOfBounds));
}

#[test]
fn integers_compare_as_on_the_host() {
    let orders = [("lt", [1, 0, 0]), ("le", [1, 1, 0]), ("eq", [0, 1, 0]), ("ne", [1, 0, 1]), ("ge", [0, 1, 1])];
    for (relation, expected) in orders.into_iter().chain([("gt", [0, 0, 1])]) {
        let body = format!("sub.s32 %r1, %t, 1; setp.{relation}.s32 %p, %r1, 0; selp.u32 %r0, 1, 0, %p;");
        assert_eq!(run(3, &body), Ok(expected.into()), "{relation}");
    }
}

#[test]
fn what_is_not_known_is_an_error_even_if_it_never_runs() {
    assert_eq!(run(1, "ret; frobnicate.b32 %r0, %t;"), Err(Kind::Unsupported));
    assert_eq!(run(1, "ret; add.novel.u32 %r0, %t, %t;"), Err(Kind::Unsupported));
}

#[test]
fn each_scope_has_its_own_names_and_lanes_reconverge_after_a_loop() {
    let count = "{ .reg .b32 n; .reg .pred more; mov.u32 n, 0;
        again: add.u32 n, n, 1; add.u32 %r0, %r0, 1; setp.le.u32 more, n, %t; @more bra again; }";
    let body = format!("mov.u32 %r0, 0; {count} {count} shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;");
    assert_eq!(run(32, &body), Ok((0..32).map(|thread| 2 * (thread ^ 1) + 2).collect()));
}

#[test]
fn a_matrix_survives_a_store_and_a_load_by_a_whole_warp() {
    let body = "mad.lo.u32 %r1, %t, 16, tile;
        stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%r1], {%t};
        ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r0}, [%r1];";
    assert_eq!(run(32, body), Ok((0..32).collect()));
    assert_eq!(run(16, body), Err(Kind::PartialWarp));
    assert_eq!(broken(32, body, "ldmatrix", "setp.lt.u32 %p, %t, 8; @%p ldmatrix"), Some(Kind::PartialWarp));
}

#[test]
fn the_first_thread_alone_may_store_its_share_of_a_fragment_but_two_may_not() {
    let body = "setp.lt.u32 %p, %t, 1; mov.u32 %r1, 7;
        @%p wmma.store.d.sync.aligned.row.m16n16k16.f16 [%out], {%r1, %r1, %r1, %r1}, 16; ret;";
    let words = run(128, body).unwrap();
    assert_eq!((0..128).filter(|&nth| words[nth] == 7).collect::<Vec<_>>(), [0, 4, 64, 68]);
    assert_eq!(broken(128, body, "%t, 1", "%t, 2"), Some(Kind::PartialWarp));
}

#[test]
fn a_copy_lands_only_at_its_wait() {
    let body = "st.global.u32 [%out], %t; cp.async.ca.shared.global [%own], [%out], 4;
        cp.async.commit_group; cp.async.wait_group 0; ld.shared.u32 %r0, [%own];";
    assert_eq!(run(32, body), Ok((0..32).collect()));
    assert_eq!(broken(32, body, "wait_group 0", "wait_group 1"), Some(Kind::MissingWait));
}

#[test]
fn threads_may_copy_one_value_side_by_side_but_not_two() {
    let body = "st.global.u32 [%out], 5; cp.async.ca.shared.global [tile], [%out], 4;
        cp.async.wait_all; bar.sync 0; ld.shared.u32 %r0, [tile];";
    assert_eq!(run(64, body), Ok(vec![5; 64]));
    assert_eq!(broken(64, body, "5", "%t"), Some(Kind::MissingWait));
}

#[test]
fn a_bulk_reduction_needs_its_fence_and_its_wait() {
    let body = "st.global.u32 [%out], 100; st.shared.u32 [%own], %t; fence.proxy.async; bar.sync 0;
        setp.eq.u32 %p, %t, 0; @%p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%out], [tile], 128;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; ret;";
    assert_eq!(run(32, body), Ok((100..132).collect()));
    assert_eq!(broken(32, body, "fence.proxy.async;", ""), Some(Kind::MissingFence));
    assert_eq!(broken(32, body, "read 0", "read 1"), Some(Kind::MissingWait));
}

#[test]
fn wgmma_owns_its_registers_and_its_stage_until_the_wait() {
    // Both descriptors start at the tile, and their offsets of 0 make every core matrix its first 128 bytes of ones.
    let body = "st.shared.u32 [%own], 0x3c003c00; fence.proxy.async; bar.sync 0;
        mov.u64 %d0, tile; shr.u64 %d0, %d0, 4; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r1, %r2, %r3, %r4}, %d0, %d0, 0, 1, 1, 0, 0;
        wgmma.commit_group.sync.aligned; /*early*/ wgmma.wait_group.sync.aligned 0;
        cvt.rni.u32.f32 %r0, %r1;";
    assert_eq!(run(128, body), Ok(vec![16; 128]));
    assert_eq!(run(96, body), Err(Kind::PartialWarp));
    assert_eq!(broken(128, body, "wgmma.fence.sync.aligned;", ""), Some(Kind::MissingFence));
    assert_eq!(broken(128, body, "fence.proxy.async;", ""), Some(Kind::MissingFence));
    assert_eq!(broken(128, body, "aligned 0", "aligned 1"), Some(Kind::MissingWait));
    assert_eq!(broken(128, body, "/*early*/", "bar.sync 0; st.shared.u32 [%own], 0;"), Some(Kind::MissingWait));
}

#[test]
fn a_conversion_to_fp8_saturates_and_rounds_to_even() {
    let body = "cvt.rn.satfinite.e4m3x2.f32 %h, 1000.0, 1.0625; cvt.rn.f16x2.e4m3x2 %r0, %h;";
    assert_eq!(run(1, body), Ok(vec![0x5f00_3c00]));
}
