//! One try at running an operation, and how its failure is seen.

use cubecl::client::Client;
use cubecl::server::Handle;

use crate::tile::{Plan, Refusal};

/// Whoever makes it names what it [reads](Self::reads) and then what it [wrote](Self::wrote). On failure it leaves
/// the operands as they were, so that another plan can be tried.
pub struct Attempt<'a> {
    pub plan: Plan,
    pub client: &'a Client,
    /// The plan is new, so the attempt waits until its kernels have compiled.
    pub confirms: bool,
}

impl Attempt<'_> {
    /// An input that already carries an error passes it on, through no fault of the plan.
    pub fn reads<'h>(&mut self, inputs: impl IntoIterator<Item = &'h Handle>) {
        self.confirms = self.confirms && confirm(self.client, inputs).is_ok();
    }

    pub fn wrote<'h>(&self, results: impl IntoIterator<Item = &'h Handle>) -> Result<(), Refusal> {
        if self.confirms { confirm(self.client, results) } else { Ok(()) }
    }
}

/// Waits for the kernels that write `buffers` to compile, but not to run.
pub fn confirm<'h>(client: &Client, buffers: impl IntoIterator<Item = &'h Handle>) -> Result<(), Refusal> {
    client.check(buffers).map_err(|error| Refusal::of_failure(&error))
}
