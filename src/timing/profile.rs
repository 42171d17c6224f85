//! Every launch of a stretch of work, as a table and as a trace.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;

use crate::Plan;

/// One run of one kernel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Launch {
    /// The kernel's name, without its path and its type arguments.
    pub kernel: String,
    /// Whether it is one of this crate's kernels.
    pub is_tile: bool,
    /// The problem that it served, as the report prints it, if a plan was chosen for it.
    pub problem: Option<String>,
    /// That plan.
    pub plan: Option<Plan>,
    /// From the start of the first launch.
    pub start: Duration,
    /// `None` if the device did not time it, as during graph capture.
    pub time: Option<Duration>,
}

/// What [`profile`](crate::profile) saw. It prints as a table, with the launches of one kernel and problem in one row.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Profile {
    pub(super) launches: Vec<Launch>,
}

impl Profile {
    /// In the order in which they were made.
    pub fn launches(&self) -> &[Launch] {
        &self.launches
    }

    /// The sum of the launches' times, which leaves out the gaps between them.
    pub fn device_time(&self) -> Duration {
        total(&self.launches)
    }

    /// The launches as JSON in the Trace Event format, which Perfetto opens.
    pub fn trace(&self) -> String {
        let micros = |time: Duration| time.as_secs_f64() * 1e6;
        let events = self.launches.iter().map(|it| {
            json!({
                "name": it.title(), "cat": it.owner(), "ph": "X", "pid": 1, "tid": 1,
                "ts": micros(it.start), "dur": micros(it.time.unwrap_or_default()), "args": { "plan": it.plan },
            })
        });
        json!({ "traceEvents": events.collect::<Vec<_>>() }).to_string()
    }
}

impl Launch {
    fn title(&self) -> String {
        self.problem.as_ref().map_or_else(|| self.kernel.clone(), |problem| format!("{}: {problem}", self.kernel))
    }

    fn owner(&self) -> &'static str {
        if self.is_tile { "tile" } else { "Burn" }
    }
}

fn total<'a>(launches: impl IntoIterator<Item = &'a Launch>) -> Duration {
    launches.into_iter().filter_map(|it| it.time).sum()
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let millis = |time: Duration| time.as_secs_f64() * 1e3;
        let share = |time: Duration| 100.0 * time.div_duration_f64(self.device_time().max(Duration::from_nanos(1)));
        let (all, ours) = (&self.launches, || self.launches.iter().filter(|it| it.is_tile));
        write!(f, "{} launches took {:.3} ms on the device. ", all.len(), millis(self.device_time()))?;
        write!(f, "{} were tile kernels, with {:.1}% of the time.", ours().count(), share(total(ours())))?;
        if let untimed @ 1.. = all.iter().filter(|it| it.time.is_none()).count() {
            write!(f, " {untimed} could not be timed.")?;
        }

        let mut groups: HashMap<_, Vec<&Launch>> = HashMap::new();
        all.iter().for_each(|it| groups.entry((it.title(), it.owner())).or_default().push(it));
        let mut rows: Vec<_> =
            groups.iter().map(|(name, group)| (total(group.iter().copied()), group.len(), name)).collect();
        rows.sort_by(|a, b| (b.0, a.2).cmp(&(a.0, b.2)));
        write!(f, "\n{:>10} {:>6} {:>8}  whose  kernel", "ms", "share", "launches")?;
        rows.into_iter().try_for_each(|(time, count, (title, owner))| {
            write!(f, "\n{:>10.3} {:>5.1}% {count:>8}  {owner:5}  {title}", millis(time), share(time))
        })
    }
}
