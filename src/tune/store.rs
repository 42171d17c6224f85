//! Choices that outlive the process, in CubeCL's store and so in its bundles.

use cubecl_environment::persistence::{CacheOption, Namespace, Store, StoreOptions};

use super::Family;
use super::rank::check_merge;
use super::recovery::recover_store;
use crate::signature::Signature;
use crate::tile::{Executor, Hardware, Path, Plan};

/// The first word of each value. Raise it when a change to the kernels makes earlier timings or passes misleading. A
/// value without one is of revision 1.
const KERNEL_REVISION: &str = "r2";

const BURN_WON: &str = "burn";
const TILE_WON: &str = "tile";
const PASSED: &str = "passed";

/// A stored value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kept<T> {
    Current(T),
    /// From other kernels than these.
    Stale(T),
}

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
        let namespace = format!("burn-tile/r1/{compiler}/{target}/{name}/{processors}");
        Self(Store::new(StoreOptions::new().storage(Namespace::from(namespace)).cache(CacheOption::Lazy)))
    }

    pub fn plan(&mut self, family: &dyn Family, bucket: &Signature, hardware: &Hardware) -> Option<Kept<Plan>> {
        let key = bucket.to_string();
        let kept = self.read(&key)?;
        let (Kept::Current(text) | Kept::Stale(text)) = &kept;
        let checked = text.parse::<Plan>().map_err(|error| error.to_string()).and_then(|plan| {
            let fits =
                plan.check_tiles(bucket.element, hardware).and_then(|()| check_merge(family, &plan, bucket, hardware));
            fits.map_err(|refusal| refusal.to_string())?;
            Ok(if matches!(kept, Kept::Current(_)) { Kept::Current(plan) } else { Kept::Stale(plan) })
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
        let Kept::Current(winner) = self.read(&key)? else { return None };
        match winner.as_str() {
            BURN_WON => Some(true),
            TILE_WON => Some(false),
            other => {
                log::warn!("dropping the stored winner `{other}` for {bucket}");
                self.0.purge_key(&key);
                None
            }
        }
    }

    pub fn has_passed(&mut self, path: Path) -> bool {
        self.read(&check_key(path)) == Some(Kept::Current(PASSED.into()))
    }

    pub fn keep_plan(&mut self, bucket: &Signature, plan: Plan) {
        self.write(bucket.to_string(), &plan.to_string());
    }

    pub fn keep_burn_wins(&mut self, bucket: &Signature, wins: bool) {
        self.write(rival_key(bucket), if wins { BURN_WON } else { TILE_WON });
    }

    pub fn keep_pass(&mut self, path: Path) {
        self.write(check_key(path), PASSED);
    }

    pub fn forget_pass(&mut self, path: Path) {
        self.0.purge_key(&check_key(path));
    }

    fn read(&mut self, key: &String) -> Option<Kept<String>> {
        let value = self.0.remove(key)?;
        let is_revision = |word: &str| word.strip_prefix('r').is_some_and(|number| number.parse::<u32>().is_ok());
        Some(match value.split_once(' ') {
            Some((KERNEL_REVISION, text)) => Kept::Current(text.into()),
            Some((other, text)) if is_revision(other) => Kept::Stale(text.into()),
            _ => Kept::Stale(value),
        })
    }

    /// The store refuses to overwrite, so another value goes first.
    fn write(&mut self, key: String, text: &str) {
        match self.read(&key) {
            Some(Kept::Current(held)) if held == text => return,
            Some(_) => drop(self.0.purge_key(&key)),
            None => {}
        }
        if let Err(error) = self.0.insert(key, format!("{KERNEL_REVISION} {text}")) {
            log::warn!("a tuned choice was not stored: {error}");
        }
    }
}

fn check_key(path: Path) -> String {
    format!("self-check {path}")
}

fn rival_key(bucket: &Signature) -> String {
    format!("{bucket} against Burn")
}
