//! A steady loop over one product and its ReLU, which starts on a slow plan from the store.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn_tile::{Merge, Plan, Reason, Source, ops};
use cubecl_environment::persistence::{Namespace, Store, StoreOptions};
use serde::{Deserialize, Serialize};

use super::llama::numbers;
use super::serving::Moment;

const SLOWNESS: f64 = 3.0;
/// The plans that are compiled in the search for one so slow.
const TRIES: usize = 5;
const CALLS_BETWEEN_SYNCS: usize = 8;

/// An entry of the store that starts a bucket on a slow plan.
#[derive(Serialize, Deserialize)]
pub struct Seed {
    extents: [usize; 3],
    namespace: String,
    key: String,
    value: String,
    /// The plan's measured time over that of the cost model's pick.
    pub slowness: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub is_replaced: bool,
    /// From the end of the first call.
    pub end: Moment,
    /// The seconds of a call at the start and at the end.
    pub calls: [f64; 2],
}

impl Seed {
    pub fn find(extents @ [m, n, k]: [usize; 3], device: &Device) -> Result<Self> {
        let (lhs, rhs) = (numbers([m, k], device), numbers([k, n], device));
        let time = |plan: Plan| {
            let batch = || time_calls(device, || Ok(ops::matmul_with(lhs.clone(), rhs.clone(), plan)?));
            batch().and_then(|_| Ok(batch()?.min(batch()?)))
        };
        let mut ranked = ops::matmul_plans(&lhs, &rhs)?;
        ranked.retain(|it| it.runs_untimed);
        let best = *ranked.first().context("the product has no plan")?;
        // Another split count would mend a split plan with no compile, which is the easy case.
        ranked.retain(|it| it.plan.with_merge(Merge::Whole) == it.plan);
        let (usual, mut aim, mut tried) = (time(best.plan)?, SLOWNESS, Vec::new());
        let miss = |slowness: f64| (slowness / SLOWNESS).ln().abs();
        while tried.len() < TRIES && !ranked.is_empty() && tried.iter().all(|(_, it)| miss(*it) > 0.15) {
            let nth = ranked.partition_point(|it| it.estimate < best.estimate.mul_f64(aim)).min(ranked.len() - 1);
            let plan = ranked.remove(nth).plan;
            let slowness = time(plan)? / usual;
            aim *= SLOWNESS / slowness;
            tried.push((plan, slowness));
        }
        let closest = tried.into_iter().min_by(|a, b| miss(a.1).total_cmp(&miss(b.1)));
        let (plan, slowness) = closest.context("the product has no unsplit plan")?;

        // The entry for the time used shows the store's namespace and the kernels' revision.
        let (bucket, start) = (format!("matmul f32 {m}x{n}x{k} NN"), Instant::now());
        loop {
            ensure!(start.elapsed().as_secs() < 60, "the store holds no time for {bucket}");
            time_calls(device, || Ok(lhs.clone().matmul(rhs.clone())))?;
            let mut namespaces = cubecl::environment::namespaces().into_iter().map(|it| it.namespace);
            let Some(namespace) = namespaces.find(|it| it.starts_with("burn-tile/r1/")) else { continue };
            if let Some(used) = open(&namespace).get(&format!("{bucket} used")) {
                let value = format!("{} 0; {plan}", used.split(' ').next().unwrap_or_default());
                return Ok(Self { extents, key: format!("{bucket} search"), value, slowness, namespace });
            }
        }
    }

    pub fn plant(self, seconds: f64, device: &Device) -> Result<Outcome> {
        ensure!(open(&self.namespace).insert(self.key, self.value).is_ok(), "the store refused the slow plan");
        let [m, n, k] = self.extents;
        let (lhs, rhs) = (numbers([m, k], device), numbers([k, n], device));
        let batch = || time_calls(device, || Ok(relu(lhs.clone().matmul(rhs.clone()))));
        let any_row = |wanted: fn(&burn_tile::Row) -> bool| burn_tile::report().rows().iter().any(wanted);
        batch()?;
        ensure!(any_row(|it| it.source == Some(Source::Stored)), "the slow plan did not run");

        let (start, first) = (Instant::now(), batch()?);
        while burn_tile::tuning().winners == 0 && start.elapsed().as_secs_f64() < seconds {
            batch()?;
        }
        let is_replaced = any_row(|it| it.source == Some(Source::Tuned) || it.reason == Some(Reason::TimedFaster));
        Ok(Outcome { is_replaced, end: Moment::since(start), calls: [first, batch()?.min(batch()?)] })
    }
}

fn open(namespace: &str) -> Store<String, String> {
    Store::new(StoreOptions::new().storage(Namespace::from(namespace.to_string())))
}

/// The mean seconds of a few calls.
fn time_calls(device: &Device, call: impl Fn() -> Result<Tensor<2>>) -> Result<f64> {
    let start = Instant::now();
    let _results = (0..CALLS_BETWEEN_SYNCS).map(|_| call()).collect::<Result<Vec<_>>>()?;
    device.sync()?;
    Ok(start.elapsed().as_secs_f64() / CALLS_BETWEEN_SYNCS as f64)
}
