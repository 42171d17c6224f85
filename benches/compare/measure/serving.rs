//! Models that answer requests of several lengths for a stated time.

use std::time::Instant;

use anyhow::Result;
use burn::prelude::*;
use serde::{Deserialize, Serialize};

use super::llama::Llama;
use super::translator::Translator;

const PROMPTS: [usize; 4] = [7, 12, 23, 40];
const ANSWER: usize = 6;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Model {
    Llama,
    Translator,
}

/// The state of affairs as a token arrived. The counts are those of `burn_tile::Tuning`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Moment {
    pub seconds: f64,
    pub tuning_seconds: f64,
    pub pauses: u64,
    pub fruitless_pauses: u64,
    pub winners: u64,
}

impl Moment {
    pub fn since(start: Instant) -> Self {
        let burn_tile::Tuning { time, pauses, fruitless_pauses, winners, .. } = burn_tile::tuning();
        let (seconds, tuning_seconds) = (start.elapsed().as_secs_f64(), time.as_secs_f64());
        Self { seconds, tuning_seconds, pauses, fruitless_pauses, winners }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Served {
    /// One request of each length, which compiles the first picks. The clock starts after it.
    pub first_pass: Moment,
    pub tokens: Vec<Moment>,
    pub buckets: usize,
}

/// Answers a prompt, for as long as the function says so after each token.
type Answer = Box<dyn Fn(&[i32], &mut dyn FnMut() -> bool)>;

impl Model {
    pub fn serve(self, seconds: f64, device: &Device) -> Result<Served> {
        let answer = self.load(device);
        let pass = |arrived: &mut dyn FnMut() -> bool| {
            PROMPTS.into_iter().all(|length| {
                let (prompt, mut count, mut has_time) = (Vec::from_iter((0..length as i32).map(|it| 97 * it)), 0, true);
                answer(&prompt, &mut || {
                    (count, has_time) = (count + 1, arrived());
                    has_time && count < ANSWER
                });
                has_time
            })
        };
        device.sync()?;
        let start = Instant::now();
        pass(&mut || true);
        let (first_pass, start, mut tokens) = (Moment::since(start), Instant::now(), Vec::new());
        let mut arrived = || {
            let moment = Moment::since(start);
            tokens.push(moment);
            moment.seconds < seconds
        };
        while pass(&mut arrived) {}

        let report = burn_tile::report();
        log::info!("{report}");
        let planned = report.rows().iter().filter(|it| it.plan.is_some());
        let buckets = planned.map(|it| &it.bucket).collect::<std::collections::HashSet<_>>().len();
        Ok(Served { first_pass, tokens, buckets })
    }

    fn load(self, device: &Device) -> Answer {
        match self {
            Self::Llama => {
                let model = Llama::new(device);
                Box::new(move |prompt, goes_on| {
                    let mut text = prompt.to_vec();
                    loop {
                        text.push(model.next_token(&text).into_scalar::<i32>());
                        if !goes_on() {
                            return;
                        }
                    }
                })
            }
            Self::Translator => {
                let model = Translator::new(device);
                Box::new(move |prompt, goes_on| model.translate(prompt, goes_on))
            }
        }
    }
}
