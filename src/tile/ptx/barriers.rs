//! `mbarrier`: a barrier in shared memory that counts arrivals and bytes, and that a unit can wait at without arriving.
//!
//! CubeCL's own `Barrier` brings headers that take NVRTC longer than a whole product, and sleeps while it waits.

use cubecl::prelude::*;

use super::shared_address;

const BARRIER_BYTES: u32 = 8;

/// One barrier for each slot of a ring. Each completes a *phase* when all its arrivals and all announced bytes are in.
#[derive(CubeType)]
pub struct Barriers {
    first: u32,
}

#[cube]
impl Barriers {
    /// The cube must meet before it uses them.
    pub fn new(#[comptime] count: usize, #[comptime] arrivals: usize) -> Barriers {
        let memory = Shared::<[u64]>::new_slice(count);
        let barriers = Barriers { first: shared_address::<u64>(memory.inner_ref()) };
        if UNIT_POS == 0 {
            #[unroll]
            for slot in 0..count {
                let barrier = barriers.address(slot);
                gpu_asm!(
                    "mbarrier.init.shared::cta.b64 [{barrier}], {arrivals};",
                    barrier = in(_) barrier, arrivals = const arrivals, options(explicit_mem, writes_address_space shared)
                );
            }
            publish_to_async_proxy();
        }
        barriers
    }

    pub fn address(&self, slot: usize) -> u32 {
        self.first + slot as u32 * BARRIER_BYTES
    }

    pub fn arrive(&self, slot: usize) {
        let barrier = self.address(slot);
        gpu_asm!(
            "mbarrier.arrive.shared::cta.b64 _, [{barrier}];",
            barrier = in(_) barrier, options(explicit_mem, reads_address_space shared, writes_address_space shared)
        );
    }

    /// Arrives, and announces the bytes that copies will bring in this phase.
    pub fn expect(&self, slot: usize, #[comptime] bytes: usize) {
        let barrier = self.address(slot);
        gpu_asm!(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{barrier}], {bytes};",
            barrier = in(_) barrier, bytes = const bytes, options(explicit_mem, reads_address_space shared, writes_address_space shared)
        );
    }

    /// Returns once the phase of this parity is complete. A new barrier counts the odd one as that.
    pub fn wait(&self, slot: usize, parity: u32) {
        let barrier = self.address(slot);
        gpu_asm!(
            "{{ .reg .pred is_complete;",
            "again: mbarrier.try_wait.parity.shared::cta.b64 is_complete, [{barrier}], {parity};",
            "@!is_complete bra again; }}",
            barrier = in(_) barrier, parity = in(_) parity, options(explicit_mem, reads_address_space shared, writes_address_space shared)
        );
    }
}

/// Orders this unit's accesses to shared memory before later ones by TMA and `wgmma`, which go another way.
#[cube]
pub fn publish_to_async_proxy() {
    gpu_asm!("fence.proxy.async.shared::cta;", options(explicit_mem, reads_address_space shared, writes_address_space shared));
}
