//! What the environment asks of the driver.

use std::env;
use std::path::PathBuf;
use std::process;
use std::sync::LazyLock;

use crate::card::{CARDS, Card};

pub struct Settings {
    pub card: &'static Card,
    pub cards: usize,
    /// The file that findings are appended to. Whoever names it must fail if it is not empty at the end.
    pub findings: Option<PathBuf>,
    /// Whether a kernel goes on after a hazard in shared memory, as it would on a real card.
    pub keeps_going: bool,
    /// Whether each launch is printed as it ends.
    pub traces: bool,
    /// The folder in which NVRTC's results are kept.
    pub ptx_cache: Option<PathBuf>,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    Settings::from_environment().unwrap_or_else(|reason| {
        eprintln!("error: {reason}");
        process::exit(2)
    })
});

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Settings {
    fn from_environment() -> Result<Self, String> {
        let card = match variable("SOFTWARE_CUDA_CARD") {
            None => &CARDS[0],
            Some(key) => CARDS.iter().find(|card| card.key == key).ok_or_else(|| {
                let keys = CARDS.each_ref().map(|card| card.key).join(", ");
                format!("SOFTWARE_CUDA_CARD is `{key}`, which is none of {keys}")
            })?,
        };
        let cards = match variable("SOFTWARE_CUDA_CARDS").as_deref() {
            None | Some("1") => 1,
            Some("2") => 2,
            Some(other) => return Err(format!("SOFTWARE_CUDA_CARDS is `{other}`, and must be 1 or 2")),
        };
        Ok(Self {
            card,
            cards,
            findings: variable("SOFTWARE_CUDA_FINDINGS").map(PathBuf::from),
            keeps_going: variable("SOFTWARE_CUDA_KEEP_GOING").is_some(),
            traces: variable("SOFTWARE_CUDA_TRACE").is_some(),
            ptx_cache: variable("SOFTWARE_CUDA_PTX_CACHE").map(PathBuf::from),
        })
    }
}
