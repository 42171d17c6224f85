use crate::{Plan, Refusal};

/// What `burn-tile` can refuse.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// [`install`](crate::install) came after Burn had started.
    #[error(
        "burn_tile::install() came too late: Burn fixes its fusers at the first tensor operation. \
         Move the call to the top of main, before any tensor or module is created"
    )]
    InstalledLate,
    /// Burn would not take the fuser, as when two versions of this crate are installed.
    #[error("Burn refused the tile fuser: {0}")]
    Registration(String),
    /// An environment variable has a value that means nothing.
    #[error("{variable}={value} is not known; use one of: {known}")]
    #[non_exhaustive]
    UnknownSetting {
        /// The variable's name.
        variable: &'static str,
        /// What it holds.
        value: String,
        /// What it may hold.
        known: String,
    },
    /// Two operands do not go together.
    #[error("{operation}: {cause}: {first}, and {second}")]
    #[non_exhaustive]
    Operands {
        /// The function that was called.
        operation: &'static str,
        /// What is wrong.
        cause: &'static str,
        /// One operand's name, shape, type and device.
        first: String,
        /// The other's.
        second: String,
    },
    /// Shapes and options do not make a problem, as when a window is larger than its padded input.
    #[error("{operation}: {cause}")]
    #[non_exhaustive]
    Shape {
        /// The function that was called.
        operation: &'static str,
        /// What is wrong, with its numbers.
        cause: String,
    },
    /// An option has a value that means nothing.
    #[error("{operation}: {cause}")]
    #[non_exhaustive]
    Option {
        /// The function that was called.
        operation: &'static str,
        /// The option, its value and what it may be.
        cause: String,
    },
    /// The device cannot store the operands' type.
    #[error("{device} has no {dtype} support")]
    #[non_exhaustive]
    UnsupportedDtype {
        /// The type's name.
        dtype: &'static str,
        /// The device's name.
        device: String,
    },
    /// The problem is past a limit of the device, whatever the plan.
    #[error("the problem is too large for {device}: {refusal}")]
    #[non_exhaustive]
    TooLarge {
        /// The device's name.
        device: String,
        /// The limit in the way.
        refusal: Refusal,
    },
    /// A plan was pinned or asked for, or a remote device attached, where no tile kernel can run.
    #[error("no tile kernel can run here: {0}")]
    NotServed(String),
    /// A graph would not do what the closure of a [`Replay`](crate::Replay) does.
    #[error("the closure cannot be replayed: it {cause}")]
    #[non_exhaustive]
    Replay {
        /// What the closure did.
        cause: String,
    },
    /// The device cannot run a pinned plan.
    #[error("{device} cannot run the plan `{plan}`: {refusal}")]
    #[non_exhaustive]
    Plan {
        /// The plan.
        plan: Box<Plan>,
        /// The device's name.
        device: String,
        /// The limit or feature in the way.
        refusal: Refusal,
    },
}
