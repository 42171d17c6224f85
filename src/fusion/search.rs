//! Makes Burn's fusion search offer every product and reduction to the fusers.

use std::sync::Arc;

use burn_std::config::{BurnConfig, RuntimeConfig};

/// Burn normally explores several independent blocks at once. It then runs a whole stretch unfused
/// if it cannot order them, and at a sync whatever follows each block's head. With one block, a
/// product behind other work ends the search, and is the head of the next.
pub fn keep_queue_order() {
    // The fields are private, so the change goes through the serialised form.
    let mut settings = serde_json::to_value(&*BurnConfig::get()).expect("Burn's settings serialise");
    settings["fusion"]["beam_search"]["max_blocks"] = 1.into();
    *BurnConfig::storage().lock() = Some(Arc::new(serde_json::from_value(settings).expect("and read back")));
}
