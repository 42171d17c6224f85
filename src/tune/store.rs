//! Choices that outlive the process, in CubeCL's store and so in its bundles.

use cubecl_environment::persistence::{CacheOption, Namespace, Store, StoreOptions};

use super::Family;
use super::rank::check_merge;
use super::recovery::recover_store;
use crate::signature::Signature;
use crate::tile::{Executor, Hardware, Plan};

/// Raise this when a change to the kernels makes earlier timings misleading.
const KERNEL_REVISION: u32 = 1;

const BURN_WON: &str = "burn";
const TILE_WON: &str = "tile";

/// Keys and values are the text that the report prints. Nothing read here is trusted: an entry that
/// does not parse, or that the device cannot run, costs a warning and a new tuning.
pub struct Choices(Store<String, String>);

impl Choices {
    pub fn open(Executor { client, hardware, .. }: &Executor) -> Self {
        recover_store();
        // The fingerprint is the same under WGSL and SPIR-V, and under both of CUDA's compilers.
        let compiler = format!("{}{}", client.name(), if hardware.tma { "+tma" } else { "" });
        let Hardware { name, processors, .. } = hardware;
        let target = &client.properties().identity.fingerprint;
        // CubeCL's version is left out, so that plans outlast an upgrade.
        let namespace = format!("burn-tile/r{KERNEL_REVISION}/{compiler}/{target}/{name}/{processors}");
        Self(Store::new(StoreOptions::new().storage(Namespace::from(namespace)).cache(CacheOption::Lazy)))
    }

    pub fn plan(&mut self, family: &dyn Family, bucket: &Signature, hardware: &Hardware) -> Option<Plan> {
        let key = bucket.to_string();
        let text = self.0.remove(&key)?;
        let checked = text.parse::<Plan>().map_err(|error| error.to_string()).and_then(|plan| {
            let fits =
                plan.check_tiles(bucket.element, hardware).and_then(|()| check_merge(family, &plan, bucket, hardware));
            fits.map_err(|refusal| refusal.to_string())?;
            Ok(plan)
        });
        checked
            .inspect_err(|cause| {
                log::warn!("dropping the stored plan `{text}` for {bucket}: {cause}");
                self.0.purge_key(&key);
            })
            .ok()
    }

    pub fn burn_wins(&mut self, bucket: &Signature) -> Option<bool> {
        let key = rival_key(bucket);
        match self.0.remove(&key)?.as_str() {
            BURN_WON => Some(true),
            TILE_WON => Some(false),
            other => {
                log::warn!("dropping the stored winner `{other}` for {bucket}");
                self.0.purge_key(&key);
                None
            }
        }
    }

    pub fn keep_plan(&mut self, bucket: &Signature, plan: Plan) {
        self.write(bucket.to_string(), plan.to_string());
    }

    pub fn keep_burn_wins(&mut self, bucket: &Signature, wins: bool) {
        self.write(rival_key(bucket), if wins { BURN_WON } else { TILE_WON }.into());
    }

    fn write(&mut self, key: String, value: String) {
        if let Err(error) = self.0.insert(key, value) {
            log::warn!("a tuned choice was not stored: {error}");
        }
    }
}

fn rival_key(bucket: &Signature) -> String {
    format!("{bucket} against Burn")
}
